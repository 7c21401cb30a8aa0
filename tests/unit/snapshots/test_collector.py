import asyncio
import os
from contextlib import ExitStack

import pytest

from aenv_core.catalog import schema, snapshots, sweep
from aenv_core.model.errors import ConflictError, NotFoundError
from aenv_core.model.snapshot import IMAGE, TEMPLATE, Snapshot
from tests.unit.snapshots.depot import EMPTY, HEAP, MIB, OWNER, open_depot, scatter

HOUR = 3601


async def bare_image(depot):
    file = await depot.snapshots.seal(depot.draft(b"image"), "key")
    return Snapshot(file.id, {IMAGE: file}, EMPTY.start, EMPTY.vmm)


@pytest.fixture
async def other(depot, tmp_path):
    async with open_depot(tmp_path, "two") as other:
        await depot.collect()
        await other.collect()
        yield other


async def test_deleting_a_parent_never_harms_a_child(depot, randomness):
    heap = randomness.randbytes(2 * MIB)
    parent, first = await depot.keep({HEAP: heap})
    heap = scatter(randomness, heap, 10)
    child, second = await depot.keep({HEAP: heap}, parent)
    await depot.delete(first)
    await depot.collect()
    assert not depot.path(parent).exists()
    assert len(depot.store.blobs("manifests")) == len(depot.store.blobs("files")) == 1
    assert await depot.read_from_store(child) == {HEAP: heap}
    with pytest.raises(NotFoundError), depot.snapshots.hold(parent):
        pass
    with pytest.raises(NotFoundError):
        await depot.snapshots.snapshot(parent.id)
    await depot.delete(second)
    await depot.collect()
    assert not await depot.remains()


async def test_one_pass_takes_any_amount(depot):
    for _ in range(100):
        await depot.add({HEAP: b"x"}, durable=False)
    await depot.collect()
    assert not await depot.remains()


async def test_a_deleted_template_loses_its_manifest_but_its_users_keep_their_files(depot):
    snapshot, build = await depot.keep({HEAP: b"state"})
    sandbox = await depot.place(snapshot, running=True)
    await depot.delete(build)
    await depot.collect()
    assert not depot.store.blobs("manifests")
    with depot.snapshots.hold(snapshot):
        await depot.kill(sandbox)
        await depot.collect()
        assert await depot.read_from_store(snapshot) == {HEAP: b"state"}
    await depot.collect()
    assert not await depot.remains()


async def test_a_resumed_sandbox_loses_its_manifest(depot):
    snapshot = await depot.add({HEAP: b"state"})
    sandbox = await depot.place(snapshot)
    await depot.publisher.publish(snapshot, sandbox)
    await depot.collect()
    assert depot.store.blobs("manifests")
    await depot.place(snapshot, sandbox, running=True)
    await depot.collect()
    assert not depot.store.blobs("manifests")


async def test_a_stored_ancestor_stays_until_its_descendant_is_stored(depot, randomness):
    heap = randomness.randbytes(2 * MIB)
    first, build = await depot.keep({HEAP: heap})
    second = await depot.add({HEAP: heap}, first)
    third = await depot.add({HEAP: scatter(randomness, heap, 10)}, EMPTY, second)
    sandbox = await depot.place(third)
    await depot.delete(build)
    await depot.collect()
    assert [depot.path(s).exists() for s in (first, second, third)] == [True, False, True]
    before = depot.store.size()
    await depot.publisher.publish(third, sandbox)
    assert depot.store.size() - before < MIB / 8
    await depot.collect()
    assert await depot.count("snapshots") == 1


async def test_a_hold_taken_during_a_survey_wins(depot, monkeypatch):
    snapshot, run = await depot.add({HEAP: b"state"}), depot.catalog.run
    with ExitStack() as held:

        async def hold_late(query, *arguments):
            result = await run(query, *arguments)
            if query is sweep.mark_and_sweep:
                held.enter_context(depot.snapshots.hold(snapshot))
            return result

        monkeypatch.setattr(depot.catalog, "run", hold_late)
        await depot.collect()
        assert await depot.read(snapshot) == {HEAP: b"state"}


async def test_caches_last_while_a_template_builds_on_them_or_for_an_hour(depot):
    bare = await bare_image(depot)
    step = await depot.add({TEMPLATE: b"step"}, bare, base=bare)
    failed = await depot.add({TEMPLATE: b"of a failed build"}, step, base=step)
    last, build = await depot.keep({TEMPLATE: b"last"}, step, base=step)
    for snapshot in (step, failed, last):
        await depot.catalog.run(snapshots.set_step, OWNER, snapshot.id, depot.node, snapshot.id)
    await depot.age(HOUR)
    await depot.catalog.run(snapshots.find_step, OWNER, failed.id, depot.node)
    await depot.collect()
    assert await depot.count("step_cache") == 3
    await depot.age(HOUR)
    await depot.collect()
    assert [depot.path(s, TEMPLATE).exists() for s in (step, failed, last)] == [True, False, True]
    await depot.delete(build)
    await depot.age(HOUR)
    await depot.collect()
    assert not await depot.remains()


async def test_cached_memory_goes_soon_after_its_template(depot):
    warm, build = await depot.keep({HEAP: b"memory"})
    await depot.catalog.run(snapshots.set_step, OWNER, "start", depot.node, warm.id)
    derived, _ = await depot.keep({TEMPLATE: b"disk"}, warm)
    await depot.age(61)
    await depot.collect()
    assert await depot.count("step_cache") == 1
    await depot.delete(build)
    await depot.collect()
    assert os.listdir(depot.volume.files) == [derived.files[TEMPLATE].id]


async def test_a_bare_image_stays_while_it_is_new_or_held(depot):
    bare = await bare_image(depot)
    await depot.collect()
    await depot.age(HOUR)
    with depot.snapshots.hold(bare):
        await depot.collect()
    assert await depot.read(bare) == {IMAGE: b"image"}
    await depot.collect()
    assert not await depot.remains()


async def test_what_a_crash_left_goes_but_not_a_file_that_is_arriving(depot, monkeypatch):
    for name in ("stray", ".stray.draft"):
        (depot.volume.files / name).touch()
    run = depot.catalog.run

    async def collect_first(query, *arguments):
        if query is snapshots.add_snapshot:
            await depot.collect()
        return await run(query, *arguments)

    monkeypatch.setattr(depot.catalog, "run", collect_first)
    snapshot = await depot.add({HEAP: b"state"})
    assert os.listdir(depot.volume.files) == [snapshot.files[HEAP].id]


async def test_the_catalog_is_synced_before_anything_is_deleted(depot, monkeypatch):
    snapshot, build = await depot.keep({HEAP: b"state"})
    await depot.collect()
    await depot.delete(build)
    seen = []

    async def sync():
        seen.append(
            (await depot.count("files"), depot.path(snapshot).exists(), depot.store.blobs())
        )

    blobs = depot.store.blobs()
    monkeypatch.setattr(depot.catalog, "sync", sync)
    await depot.collect()
    assert seen[0] == (0, True, blobs)


async def test_a_lost_catalog_harms_nothing_and_says_so_once(depot, tmp_path, caplog):
    snapshot, _ = await depot.keep({HEAP: b"state"})
    await depot.collect()
    async with open_depot(tmp_path, catalog="new.db") as new:
        _, build = await new.keep({HEAP: b"state"})
        await new.delete(build)
        blobs, running = new.store.blobs(), asyncio.create_task(new.collector.run())
        while new.store.calls["get", "catalog-id"] < 3:
            await asyncio.sleep(0.01)
        running.cancel()
        assert caplog.text.count("belongs to catalog") == 1
        with pytest.raises(ConflictError, match="catalog-id"):
            await new.collect()
        assert new.store.blobs() == blobs
        assert os.listdir(new.volume.files) == [snapshot.files[HEAP].id]
        await new.store.delete("catalog-id")
        await new.collect()
    assert await depot.read_from_store(snapshot) == {HEAP: b"state"}


async def test_a_chunk_that_is_stored_again_while_it_is_being_deleted_survives(depot, other):
    _, build = await depot.keep({HEAP: b"same"})
    await depot.delete(build)
    again = []

    async def store_again(call, key):
        if call == "delete" and key.startswith("chunks/"):
            again.append((await other.keep({HEAP: b"same"}))[0])

    depot.store.hook = store_again
    await other.catalog.run(sweep.renew, sweep.HoldLease("two", 600, set(), heeded_round=10**9))
    await depot.collect()
    assert await depot.read_from_store(*again) == {HEAP: b"same"}


@pytest.mark.parametrize("has_crashed", [False, True])
async def test_another_nodes_hold_lasts_as_long_as_its_lease(depot, other, has_crashed):
    snapshot, build = await depot.keep({HEAP: b"state"})
    with ExitStack() as held:
        held.enter_context(other.snapshots.hold(snapshot))
        await depot.delete(build)
        for node in (depot, depot, other, depot, depot):
            await node.collect()
            assert await other.read_from_store(snapshot) == {HEAP: b"state"}
        if has_crashed:
            await depot.age(HOUR, schema.leases.c.expires_at)
            await depot.collect()
            assert not await depot.remains()
    for node in (other, depot, other, depot):
        await node.collect()
    assert not await depot.remains() + await other.remains()


async def test_a_snapshot_goes_only_once_every_node_refuses_to_hold_it(depot, other):
    snapshot = await depot.add({HEAP: b"state"})
    await depot.collect()
    assert await depot.count("snapshots") == 1
    await other.collect()
    assert await depot.count("snapshots") == 0
    for node in (depot, other):
        with pytest.raises(NotFoundError), node.snapshots.hold(snapshot):
            pass


async def test_a_node_does_not_condemn_what_another_has_just_made(depot, other):
    with ExitStack() as held:
        snapshot = await other.add({HEAP: b"state"}, held=held)
        await depot.collect()
        await other.publisher.publish(snapshot, await other.name(snapshot))
    with depot.snapshots.hold(snapshot):
        assert await depot.read(snapshot) == {HEAP: b"state"}


async def test_one_pass_takes_more_garbage_than_a_round_judges(depot, monkeypatch):
    monkeypatch.setattr(sweep, "_SUSPECTS_AT_ONCE", 2)
    kept, _ = await depot.keep({HEAP: b"kept"})
    for number in range(5):
        await depot.add({HEAP: b"unnamed %d" % number}, kept)
        _, build = await depot.keep({HEAP: b"deleted %d" % number}, kept)
        await depot.delete(build)
    await depot.collector.collect()
    assert await depot.count("snapshots") == 1
    assert (await depot.read_from_store(kept))[HEAP] == b"kept"
