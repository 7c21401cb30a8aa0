import os
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import count
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_core.builtin.filesystem.backend import FilesystemStore
from aenv_core.catalog import sandboxes, templates
from aenv_core.catalog.overviews import TemplateReads
from aenv_core.clock import Clock
from aenv_core.model.errors import AenvError, ConflictError, NotFoundError, SetupError
from aenv_core.model.network import Egress
from aenv_core.model.sandbox import Pause, Tier
from aenv_core.model.template import SnapshotFilter, SnapshotTerms
from aenv_core.peers.calls import Peers
from aenv_core.restarts.handover import Restart
from aenv_core.sandboxes.lease import Lease
from aenv_core.sandboxes.lifecycle import SandboxLifecycle
from aenv_core.sandboxes.rows import SandboxRows
from aenv_core.sandboxes.service import SandboxService
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.rebuild import rebuild_catalog
from tests.unit.snapshots.depot import HEAP, MIB, OWNER, RESOURCES, open_depot, scatter


@pytest.fixture
def rebuild(tmp_path):
    async def rebuild(name="new", prune=False, kind=FilesystemStore):
        async with aclosing(kind(tmp_path / "store")) as store:
            return await rebuild_catalog(tmp_path / f"{name}.db", store, name, prune=prune)

    return rebuild


@pytest.fixture
def rebuilt(tmp_path, rebuild):
    """A node with nothing but the store, after a pass of collection."""
    numbers = count()

    @asynccontextmanager
    async def rebuilt(**options):
        outcome = await rebuild(name := f"node{next(numbers)}", **options)
        async with open_depot(tmp_path, name, f"{name}.db") as depot:
            depot.outcome = outcome
            await depot.collect()
            yield depot

    return rebuilt


async def publish_all(depot):
    for build in await depot.catalog.run(templates.unpublished, depot.node):
        await depot.publisher.publish(await depot.snapshots.snapshot(build.snapshot_id), build)


async def build(depot, name, data, tags=("default",), owner=OWNER):
    with ExitStack() as held:
        snapshot = await depot.add({HEAP: data}, held=held, owner=owner)
        begun = await depot.catalog.run(
            templates.add_build, owner, depot.node, name, tags, RESOURCES
        )
        await depot.catalog.run(templates.finish_build, begun, snapshot.id)
    await publish_all(depot)
    return begun


async def read(depot, name, tag="default", owner=OWNER):
    found = await depot.catalog.run(templates.ready_build, owner, name, tag)
    return (await depot.read(await depot.snapshots.snapshot(found.snapshot_id)))[HEAP]


async def pause(depot, data, sandbox=None, days_ago=0):
    snapshot = await depot.add({HEAP: data})
    since = datetime.now(UTC) - timedelta(days_ago)
    sandbox = replace(await depot.place(snapshot, sandbox), pause=Pause(Tier.LOCAL, since))
    await depot.publisher.publish(snapshot, sandbox)
    return sandbox


async def test_names_tags_and_owners_come_back(depot, rebuilt):
    await build(depot, "app", b"first", ["default", "old", "dropped", "moved"])
    await build(depot, "app", b"second")
    await build(depot, "app", b"theirs", owner="other")
    await depot.catalog.run(templates.add_tags, OWNER, "app", "default", ["moved", "added"])
    await depot.catalog.run(templates.remove_tags, OWNER, "app", ["dropped"])
    await publish_all(depot)
    async with rebuilt() as new:
        for query in [(templates.listed_builds,), (templates.get_tags, OWNER, "app")]:
            assert await new.catalog.run(*query) == await depot.catalog.run(*query)
        tags = {"default": b"second", "old": b"first", "moved": b"second", "added": b"second"}
        assert {tag: await read(new, "app", tag) for tag in tags} == tags
        assert await read(new, "app", owner="other") == b"theirs"
        assert len(new.store.blobs("manifests")) == 3
        await new.catalog.run(templates.remove_tags, OWNER, "app", ["old"])
        await publish_all(new)
    async with rebuilt() as newer:
        with pytest.raises(NotFoundError):
            await read(newer, "app", "old")


async def test_a_snapshots_labels_and_expiry_come_back(depot, rebuilt):
    snapshot = await depot.add({HEAP: b"saved"})
    sandbox, terms = await depot.place(snapshot), SnapshotTerms({"step": "7"}, 3600)
    taken, _ = await depot.catalog.run(
        templates.add_snapshot_build, sandbox, "taken", "default", snapshot.id, None, terms
    )
    await publish_all(depot)
    async with rebuilt() as new:
        wanted = SnapshotFilter(labels=terms.labels)
        (found,) = await TemplateReads(new.catalog).snapshots(OWNER, wanted)
    assert taken.expires_at
    assert (found.id, found.expires_at) == (taken.id, taken.expires_at)


async def test_collection_spares_what_is_in_use_and_takes_the_rest(depot, rebuilt, randomness):
    heap = randomness.randbytes(2 * MIB)
    parent, parents_build = await depot.keep({HEAP: heap})
    child, childs_build = await depot.keep({HEAP: (heap := scatter(randomness, heap, 9))}, parent)
    blobs = depot.store.blobs()
    async with rebuilt(prune=True) as new:
        await new.age(1e6)
        await new.collect()
        assert new.store.blobs() == blobs
        await new.delete(parents_build)
        await new.collect()
        assert await new.read(child) == {HEAP: heap}
        await new.delete(childs_build)
        await new.collect()
        assert not await new.remains()


async def test_a_sandbox_comes_back_as_it_was_last_paused(depot, rebuilt):
    sandbox = await pause(depot, b"later", await pause(depot, b"earlier", days_ago=1))
    async with rebuilt() as new:
        [placed] = await new.catalog.run(sandboxes.on_node, new.node)
        stored = replace(sandbox.pause, tier=Tier.STORE)
        assert placed.sandbox == replace(sandbox, node=new.node, pause=stored)
        assert await new.read(await new.snapshots.snapshot(placed.snapshot_id)) == {HEAP: b"later"}
        assert len(new.store.blobs("manifests")) == 1


@pytest.mark.parametrize("is_uploading", [False, True])
async def test_what_changes_during_a_pause_comes_back(depot, rebuilt, is_uploading):
    async def change(call="put", key="manifests/"):
        if call == "put" and key.startswith("manifests/"):
            depot.store.hook = None
            await service.set_retention(OWNER, sandbox.id, None)
            await service.set_egress(OWNER, sandbox.id, closed)

    snapshot, now, closed = await depot.add({HEAP: b"data"}), datetime.now(UTC), Egress(False)
    paused = Pause(Tier.LOCAL, now, expires_at=now + timedelta(hours=1))
    sandbox = await depot.place(snapshot, replace(await depot.place(snapshot), pause=paused))
    vmm = Mock(recover=AsyncMock(return_value={}))
    instances = Mock(snapshots=depot.snapshots, vmm=vmm, network=AsyncMock(), peers=Peers())
    admission = Mock(is_short_of_memory=lambda: False)
    pool = Mock(instances=instances, admission=admission, aclose=AsyncMock())
    rows = SandboxRows(depot.catalog, Lease())
    lifecycle = SandboxLifecycle(rows, instances, admission, Mock(), Clock())
    packages = Mock(**{"secrets.with_encrypted_rules": AsyncMock(return_value=closed)})
    parts = lifecycle, pool, Mock(), Mock(), depot.publisher, packages, Restart()
    async with aclosing(SandboxService(Settings(), depot.node, *parts)) as service:
        await service.recover()
        if is_uploading:
            depot.store.hook = change
        else:
            await service.wait_for_tier(OWNER, sandbox.id, Tier.STORE)
            await change()
        assert (await service.wait_for_tier(OWNER, sandbox.id, Tier.STORE)).pause.tier == Tier.STORE
    async with rebuilt() as new:
        [placed] = await new.catalog.run(sandboxes.on_node, new.node)
        assert (placed.sandbox.deadline, placed.sandbox.egress) == (None, closed)
        assert len(new.store.blobs("manifests")) == 1


async def test_a_replaced_snapshot_does_not_linger(depot, rebuilt):
    for data in (b"replaced", b"current"):
        snapshot = await depot.add({HEAP: data})
        taken = await depot.place(snapshot, running=True), "saved", "default", snapshot.id
        await depot.catalog.run(templates.add_snapshot_build, *taken)
        await publish_all(depot)
    async with rebuilt() as new:
        assert await read(new, "saved") == b"current"
        assert len(new.outcome.restored) == 1
        assert [len(new.store.blobs(kind)) for kind in ("manifests", "chunks")] == [1, 1]


async def test_the_newer_of_two_templates_keeps_their_name(depot, rebuilt, tmp_path):
    older = (await build(depot, "base", b"older")).template.id
    async with open_depot(tmp_path, "two", "two.db") as stranger:
        await build(stranger, "base", b"newer")
    async with rebuilt() as new:
        assert new.outcome.renamed == {older: "base"}
        assert [await read(new, "base"), await read(new, older)] == [b"newer", b"older"]
        await build(new, older, b"built again")
    async with rebuilt() as new:
        assert [await read(new, "base"), await read(new, older)] == [b"newer", b"built again"]


async def test_equal_chunks_of_two_catalogs_are_both_kept(depot, rebuilt, tmp_path):
    await build(depot, "one", b"same")
    async with open_depot(tmp_path, "two", "two.db") as stranger:
        await build(stranger, "two", b"same")
    async with rebuilt(prune=True) as new:
        await build(new, "three", b"same")
        assert len(new.store.blobs("chunks")) == 2
        assert await read(new, "one") == await read(new, "two") == b"same"


@pytest.mark.parametrize("prune", [False, True])
async def test_the_remains_of_an_upload_go_only_if_asked(depot, rebuilt, prune):
    await build(depot, "whole", b"whole")
    kept = depot.store.blobs()
    cut = await build(depot, "cut", b"cut")
    next((depot.store.root / "manifests").glob(f"{cut.id}.*")).unlink()
    every = depot.store.blobs()
    async with rebuilt(prune=prune) as new:
        assert new.outcome.unused_blobs == 3
        assert new.store.blobs() == (kept if prune else every)


DAMAGE = {
    "lost chunk": ("chunks", None),
    "lost index": ("files", None),
    "cut index": ("files", lambda blob: blob[:-1]),
    "cut manifest": ("manifests", lambda blob: blob[:-1]),
    "newer": ("manifests", lambda blob: blob.replace(b'"version":1', b'"version":2')),
    "misplaced": ("manifests", lambda blob: blob.replace(b'"revision":0', b'"revision":1')),
    "bad file id": ("manifests", lambda blob: blob.replace(b'pages":{"id":"', b'pages":{"id":".')),
}


@pytest.mark.parametrize(("kind", "change"), DAMAGE.values(), ids=DAMAGE)
async def test_a_damaged_snapshot_is_skipped_and_kept(depot, rebuild, rebuilt, kind, change):
    damaged = await build(depot, "damaged", b"damaged")
    [blob] = depot.store.blobs(kind)
    blob.write_bytes(change(blob.read_bytes())) if change else blob.unlink()
    await build(depot, "good", b"good")
    blobs = depot.store.blobs()
    with pytest.raises(ConflictError, match="--prune"):
        await rebuild(prune=True)
    async with rebuilt() as new:
        assert [damaged.id in key for key in new.outcome.skipped] == [True]
        listed = await new.catalog.run(templates.listed_builds)
        assert [each.template.name for each in listed] == ["good"]
        assert new.store.blobs() == blobs


async def test_the_old_catalog_stops_deleting(depot, rebuilt):
    _, named = await depot.keep({HEAP: b"data"})
    await depot.collect()
    async with rebuilt() as new:
        await depot.delete(named)
        with pytest.raises(ConflictError, match="belongs to catalog"):
            await depot.collect()
        assert await read(new, named.template.name) == b"data"


async def test_an_empty_store_and_an_existing_catalog_are_refused(depot, rebuild):
    with pytest.raises(SetupError, match="no manifests"):
        await rebuild()
    await build(depot, "app", b"data")
    with pytest.raises(ConflictError, match="exists"):
        await rebuild("catalog")


@pytest.mark.parametrize("failing", ["files/", "catalog-id"])
async def test_a_failing_store_leaves_no_catalog(depot, rebuild, tmp_path, failing):
    class Failing(FilesystemStore):
        async def get(self, key):
            if key.startswith(failing):
                raise AenvError("away")
            return await super().get(key)

    await build(depot, "app", b"data")
    with pytest.raises(AenvError, match="away"):
        await rebuild(kind=Failing)
    assert not (tmp_path / "new.db").exists()
    assert len((await rebuild()).restored) == 1
    assert [name for name in os.listdir(tmp_path) if name.startswith("new")] == ["new.db"]
