"""Queries on the ancestors that snapshots are stored as differences from."""

from collections.abc import Iterator
from typing import Any

from sqlalchemy import CTE, ColumnElement, Connection, Row, exists, func, select

from aenv_core.catalog.schema import builds, sandboxes, snapshots
from aenv_core.catalog.snapshots import get_snapshot
from aenv_core.model.snapshot import Snapshot

_Rows = dict[str, Row[Any]]


def with_ancestors(seeds: ColumnElement[bool], until: ColumnElement[bool]) -> CTE:
    """The ids of some snapshots and of their ancestors, up to the first that meets `until`."""
    line = select(snapshots.c.id).where(seeds).cte(recursive=True)
    parents = select(snapshots.c.parent_id).join(line, line.c.id == snapshots.c.id)
    return line.union(parents.where(~until, snapshots.c.parent_id.is_not(None)))


def with_descendants(seeds: ColumnElement[bool]) -> CTE:
    line = select(snapshots.c.id).where(seeds).cte(recursive=True)
    return line.union(select(snapshots.c.id).join(line, line.c.id == snapshots.c.parent_id))


def _ancestry(db: Connection, seeds: ColumnElement[bool], until: ColumnElement[bool]) -> _Rows:
    this, child = snapshots.c, snapshots.alias().c
    children = select(func.count()).where(child.parent_id == this.id).scalar_subquery()
    users = select(func.count()).where(sandboxes.c.snapshot_id == this.id).scalar_subquery()
    # If a shared snapshot is stored first, its descendants need no whole copy each.
    is_shared = exists().where(builds.c.snapshot_id == this.id) | (children + users > 1)
    query = select(
        this.id,
        this.parent_id,
        this.stored,
        this.has_memory,
        seeds.label("is_seed"),
        is_shared.label("is_shared"),
    ).where(this.id.in_(select(with_ancestors(seeds, until).c.id)))
    return {row.id: row for row in db.execute(query)}


def _ancestors(rows: _Rows, snapshot_id: str) -> Iterator[Row[Any]]:
    row = rows.get(snapshot_id)
    while row and (row := rows.get(row.parent_id)):
        yield row


def to_store_first(db: Connection, snapshot_id: str) -> str | None:
    """A snapshot's nearest shared ancestor, such as a fork point, unless a stored one is nearer."""
    rows = _ancestry(db, snapshots.c.id == snapshot_id, snapshots.c.stored)
    line = _ancestors(rows, snapshot_id)
    return next((row.id for row in line if row.is_shared and not row.stored), None)


def stored_ancestors(db: Connection, snapshot: Snapshot) -> list[Snapshot]:
    """The nearest stored ancestor and, if only `snapshot` has memory, the nearest that has too."""
    fits = snapshots.c.stored & snapshots.c.has_memory if snapshot.memory else snapshots.c.stored
    rows = _ancestry(db, snapshots.c.id == snapshot.id, fits & (snapshots.c.id != snapshot.id))
    stored = [row for row in _ancestors(rows, snapshot.id) if row.stored]
    chosen = stored[:1] + [row for row in stored[1:] if row.has_memory]
    return [get_snapshot(db, row.id) for row in chosen]


def needed_ancestors(db: Connection, is_used: ColumnElement[bool]) -> set[str]:
    """For each used snapshot that is not stored: its nearest shared and stored ancestors."""
    rows = _ancestry(db, is_used & ~snapshots.c.stored, snapshots.c.stored)
    needed: set[str] = set()
    for seed in (row for row in rows.values() if row.is_seed):
        line = list(_ancestors(rows, seed.id))
        needed.update([row.id for row in line if row.is_shared][:1])
        needed.update([row.id for row in line if row.stored][:1])
    return needed
