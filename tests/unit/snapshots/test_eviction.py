import asyncio
import os
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from aenv_core.catalog import snapshots
from aenv_core.host.tasks import cancel_and_wait, poll_until
from aenv_core.model.errors import AenvError
from aenv_core.model.snapshot import EXT4_LAYER, IMAGE, TEMPLATE
from aenv_core.snapshots import eviction
from aenv_core.snapshots.eviction import DiskBudget, Evictor
from tests.unit.snapshots.depot import EMPTY, HEAP, MIB, OWNER


def evictor(depot, limit_mb=0, free_mb=0, has_store=False):
    parts = depot.catalog, depot.store, depot.volume.files, depot.snapshots.uses
    return Evictor(*parts, DiskBudget(limit_mb, lambda: free_mb, has_store), depot.node)


def evict(depot, limit_mb=0, **budget):
    return evictor(depot, limit_mb, **budget).evict()


@pytest.fixture
def contents(randomness):
    return {HEAP: randomness.randbytes(MIB * 9 // 10)}


async def test_the_longest_unused_go_until_the_rest_fits_and_come_back(depot, contents):
    made = [(await depot.keep(contents))[0] for _ in range(4)]
    for age, snapshot in enumerate(made):
        os.utime(depot.path(snapshot), (age, age))
    await depot.read(made[0])
    await evict(depot, 4)
    assert len(os.listdir(depot.volume.files)) == 4
    await evict(depot, 2)
    assert [depot.path(snapshot).exists() for snapshot in made] == [True, False, False, True]
    await depot.collect()
    assert await depot.read(made[1]) == contents


async def test_what_is_in_use_or_only_on_this_node_stays(depot, contents):
    (used, _), local = await depot.keep(contents), await depot.add(contents)
    async with AsyncExitStack() as held:
        await depot.snapshots.attach(used.files[HEAP], held)
        await evict(depot)
        assert depot.path(used).exists()
    await evict(depot)
    assert os.listdir(depot.volume.files) == [local.files[HEAP].id]


async def test_a_file_that_is_attached_during_the_check_stays(depot, contents):
    async def attach(call, key):
        await depot.snapshots.attach(snapshot.files[HEAP], held)

    snapshot, _ = await depot.keep(contents)
    async with AsyncExitStack() as held:
        depot.store.hook = attach
        await evict(depot)
    assert depot.path(snapshot).exists()


@pytest.mark.parametrize("kind", ["chunks", "files"])
async def test_a_file_that_the_store_has_lost_stays(depot, contents, kind):
    snapshot, _ = await depot.keep(contents)
    depot.store.blobs(kind)[0].unlink()
    await evict(depot)
    assert depot.path(snapshot).exists()


async def test_nothing_goes_while_the_store_is_away(depot, contents):
    async def fail(call, key):
        raise AenvError("away")

    snapshot, _ = await depot.keep(contents)
    depot.store.hook = fail
    with pytest.raises(AenvError, match="away"):
        await evict(depot)
    assert depot.path(snapshot).exists()


async def test_an_eviction_that_a_crash_cut_short_is_finished(depot, contents):
    snapshot, _ = await depot.keep(contents)
    path = depot.path(snapshot)
    path.rename(path.with_name(f".{path.name}.evicted"))
    await evict(depot, 100)
    assert not os.listdir(depot.volume.files)


async def test_an_evicted_snapshot_still_spares_its_child_the_pages(depot, contents):
    parent, _ = await depot.keep(contents)
    await evict(depot)
    await depot.keep({HEAP: bytes(4096) + contents[HEAP]}, parent)
    assert len(depot.store.blobs("chunks")) == 1


async def test_a_build_and_a_start_bring_a_file_back_once(depot, contents):
    snapshot, _ = await depot.keep(contents)
    await evict(depot)
    depot.store.calls.clear()
    async with AsyncExitStack() as held:
        file, attach = snapshot.files[HEAP], depot.snapshots.attach
        await asyncio.gather(attach(file, held), attach(file, held, whole=True))
    assert set(depot.store.calls.values()) == {1}
    assert depot.path(snapshot).read_bytes() == contents[HEAP]


async def test_the_steps_below_a_template_go_too_unless_they_are_wanted(depot, contents):
    disk = {TEMPLATE: contents[HEAP]}
    steps = {key: await depot.add(disk) for key in ("old", "held", "running", "recent")}
    await depot.keep(disk, steps["old"])
    for key, step in steps.items():
        await depot.catalog.run(snapshots.set_step, OWNER, key, depot.node, step.id)
    await depot.age(600)
    await depot.catalog.run(snapshots.find_step, OWNER, "recent", depot.node)
    await depot.place(steps["running"], running=True)
    with depot.snapshots.hold(steps["held"]):
        await evict(depot, 5)
        await depot.collect()
        assert len(os.listdir(depot.volume.files)) == 5
        await evict(depot)
        await depot.collect()
    assert set(os.listdir(depot.volume.files)) == {
        steps[key].files[TEMPLATE].id for key in ("held", "running", "recent")
    }


async def test_by_default_copies_take_half_of_their_room(depot, contents):
    for _ in range(4):
        await depot.keep(contents)
    await evict(depot, None, free_mb=4)
    assert len(os.listdir(depot.volume.files)) == 4
    await evict(depot, None, free_mb=1)
    assert len(os.listdir(depot.volume.files)) == 2


async def test_beside_the_store_only_recent_small_layers_stay(depot, contents, monkeypatch):
    async def keep_layer(data):
        file = await depot.snapshots.seal(replace(depot.draft(data), format=EXT4_LAYER), "key")
        return (await depot.keep({}, base=replace(EMPTY, files={IMAGE: file})))[0]

    monkeypatch.setattr(eviction, "_SMALL_LAYER_BYTES", MIB)
    monkeypatch.setattr(eviction, "_KEPT_SMALL_LAYERS_BYTES", MIB)
    await depot.keep(contents)
    large, cold, recent = [await keep_layer(contents[HEAP] * times) for times in (2, 1, 1)]
    await depot.read(recent)
    await evict(depot, 100)
    assert len(os.listdir(depot.volume.files)) == 4
    await evict(depot, 100, has_store=True)
    assert len(os.listdir(depot.volume.files)) == 3
    assert [depot.path(each, IMAGE).exists() for each in (large, recent)] == [True, True]
    assert await depot.read(cold) == {IMAGE: contents[HEAP]}


async def test_the_disks_of_a_failed_pull_go_unless_a_build_has_them(depot, contents):
    keys = "failed", "held", "found"
    files = [await depot.snapshots.seal(depot.draft(contents[HEAP]), key) for key in keys]
    await depot.age(600)
    await depot.catalog.run(snapshots.find_image, "found", depot.node)
    with depot.snapshots.holds.keep(files[1].id):
        await evict(depot)
        await depot.collect()
    assert set(os.listdir(depot.volume.files)) == {file.id for file in files[1:]}


async def test_over_the_budget_pulls_wait_until_the_builds_are_stored(depot, contents):
    await depot.name(await depot.add(contents))
    uses, said = depot.snapshots.uses, []
    evicting = asyncio.create_task(evictor(depot).run(3600))
    await poll_until(lambda: not uses.may_pull.is_set(), 30)
    pulling = asyncio.create_task(uses.wait_for_room(said.append))
    await depot.publisher.flush()
    await pulling
    await cancel_and_wait(evicting)
    assert len(said) == 1
    assert not os.listdir(depot.volume.files)
