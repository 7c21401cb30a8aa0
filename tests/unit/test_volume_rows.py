"""What the catalog makes of a volume whose last version never reached the store."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest
from sqlalchemy import insert, update

from aenv_core.catalog import snapshots, stored, volumes
from aenv_core.catalog.schema import nodes
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.model.errors import ConflictError
from aenv_core.model.snapshot import EXT4, StoredFile
from aenv_core.model.volume import Volume

_NOW = datetime.now(UTC)
_NEW = Volume("id", "owner", "data", 64, False, "container", _NOW, _NOW, "")
_FIRST, _SECOND, _THIRD = (StoredFile(name, EXT4, 1) for name in ("first", "second", "third"))


def _add_node(db):
    texts = dict.fromkeys(("home", "mode", "pulse", "traits", "traits_id"), "")
    db.execute(insert(nodes).values(name="node", is_lost=False, times_lost=0, beat=0, **texts))


def _lose_node(db):
    db.execute(update(nodes).values(is_lost=True))


@pytest.fixture
async def run(tmp_path):
    async with open_catalog(tmp_path / "catalog.db") as catalog:
        await catalog.run(_add_node)
        await catalog.run(snapshots.add_files, [_FIRST, _SECOND, _THIRD])
        yield catalog.run


async def test_a_version_that_is_lost_with_its_node_gives_way_to_the_stored_one(run):
    first = await run(volumes.add, "node", _NEW, _FIRST)
    await run(stored.mark_stored, first.snapshot_id)
    await run(volumes.mark_stored, first)
    second = await run(volumes.replace_disk, "node", first, _SECOND)
    assert second.lost_writes is None
    await run(_lose_node)
    lost = await run(volumes.get, "owner", "data")
    assert lost.lost_writes == "node node was lost before the last writes reached the store"
    left = await run(volumes.accept_loss, "owner", "data")
    assert replace(left, changed_at=first.changed_at) == first


async def test_a_volume_that_never_reached_the_store_can_only_be_deleted(run):
    await run(volumes.add, "node", _NEW, _FIRST)
    await run(_lose_node)
    with pytest.raises(ConflictError, match="the store has nothing"):
        await run(volumes.accept_loss, "owner", "data")
    await run(volumes.remove, "owner", "data")
    assert await run(volumes.of_owner, "owner") == []


async def test_a_change_counts_once_and_only_on_the_present_version(run):
    first = await run(volumes.add, "node", _NEW, _FIRST)
    assert await run(volumes.add, "node", _NEW, _FIRST) == first  # as after a lost reply
    second = await run(volumes.replace_disk, "node", first, _SECOND)
    assert await run(volumes.replace_disk, "node", first, _SECOND) == second
    assert await run(volumes.replace_disk, "node", first, _THIRD) is None
