"""Finds the snapshots that nothing uses, and removes their rows.

A node *holds* the snapshots that it is working with. Holds live in the node's memory, and reach the
catalog only with its lease. So an unused snapshot is first *condemned* in a numbered round, and is
removed only once every node with a lease has seen that round and does not hold the snapshot.

Starts wait behind a round. So the search through all rows only reads, and gives *suspects*, which
are all that a round then judges.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    and_,
    bindparam,
    case,
    delete,
    exists,
    false,
    func,
    insert,
    select,
    update,
)

from aenv_core.catalog.database import DELETED_SECRETS
from aenv_core.catalog.garbage import CACHE_SECONDS, DeletionOrder, discard, is_held
from aenv_core.catalog.lineage import needed_ancestors, with_ancestors, with_descendants
from aenv_core.catalog.schema import (
    builds,
    holds,
    identity,
    leases,
    manifests,
    sandboxes,
    snapshot_files,
    snapshots,
    step_cache,
)
from aenv_core.catalog.stored import is_state_of
from aenv_core.catalog.volume_table import is_kept_version

_MEMORY_CACHE_SECONDS = 60
# Longer than a build takes from finding a step to holding it.
_FOUND_STEP_SECONDS = 60
# Starts wait behind each transaction.
_REMOVALS_AT_ONCE = 32
_SUSPECTS_AT_ONCE = 1000
_THIS = snapshots.c.id == bindparam("snapshot")
_GRANDPARENT = select(snapshots.c.parent_id).where(_THIS)
_REPARENT = update(snapshots).filter_by(parent_id=bindparam("snapshot"))
_UNLINK = delete(snapshot_files).filter_by(snapshot_id=bindparam("snapshot"))
_DELETE = delete(snapshots).where(_THIS)
_UNCACHED = (
    ~exists().where(step_cache.c.snapshot_id == snapshots.c.id),
    ~exists().where(manifests.c.snapshot_id == snapshots.c.id),
)
_STEP_HAS_MEMORY = exists().where(
    snapshots.c.id == step_cache.c.snapshot_id, snapshots.c.has_memory
)


@dataclass(frozen=True)
class HoldLease:
    """A node's holds, which count for `seconds` unless the node renews them."""

    node: str
    seconds: float
    held: set[str]
    heeded_round: int
    """The node grants no hold on what was condemned up to this round, unless it is in `held`."""


@dataclass(frozen=True)
class SweepResult:
    """What a round found: all condemned snapshots, and which watched snapshots no longer exist."""

    round: int
    condemned: set[str]
    gone: set[str]


@dataclass(frozen=True)
class Suspects:
    manifest_keys: Sequence[str] = ()
    snapshot_ids: Sequence[str] = ()
    due_steps: Sequence[str] = ()
    """The snapshots of cached steps that have had their time, and that no template is built on."""
    kept_steps: Sequence[str] = ()
    """Those of such steps that a template is built on."""


def find_suspects(db: Connection) -> list[Suspects]:
    """What may be garbage, held or not, in parts for a round each. There is at least one part."""
    this = manifests.c
    keys = db.scalars(select(this.key).where(~is_state_of(this.subject_id, this.snapshot_id))).all()
    unneeded = select(snapshots.c.id).where(~_is_needed(snapshots.c.id), *_UNCACHED)
    found = keys, db.scalars(unneeded).all(), *_due_steps(db)
    parts = (
        [ids[at : at + _SUSPECTS_AT_ONCE] for at in range(0, len(ids), _SUSPECTS_AT_ONCE)]
        for ids in found
    )
    return [Suspects(*part) for part in zip_longest(*parts, fillvalue=())] or [Suspects()]


def renew(db: Connection, lease: HoldLease) -> None:
    values = {"heeded_round": lease.heeded_round, "expires_at": time.time() + lease.seconds}
    if not db.execute(update(leases).filter_by(node=lease.node).values(values)).rowcount:
        db.execute(insert(leases).values(node=lease.node, **values))
    recorded = set(db.scalars(select(holds.c.id).filter_by(node=lease.node)).all())
    if released := [{"held": held} for held in recorded - lease.held]:
        db.execute(delete(holds).filter_by(node=lease.node, id=bindparam("held")), released)
    if taken := [{"node": lease.node, "id": held} for held in lease.held - recorded]:
        db.execute(insert(holds), taken)


def mark_and_sweep(
    db: Connection, lease: HoldLease, watched: set[str], suspects: Suspects
) -> SweepResult:
    """Run one round: renew the lease, condemn what is unused, and remove what is safe to."""
    db.execute(update(identity).values(round=identity.c.round + 1))
    this_round = db.execute(select(identity.c.round)).scalar_one()
    db.execute(delete(leases).where(leases.c.expires_at < time.time()))
    renew(db, lease)
    freed = *_drop_manifests(db, lease.node, suspects.manifest_keys), *_expire_steps(db, suspects)

    unused = _unused(db, lease.node, [*suspects.snapshot_ids, *freed])
    marked = select(snapshots.c.id, snapshots.c.condemned_in)
    rounds = {row[0]: row[1] for row in db.execute(marked.where(snapshots.c.condemned_in > 0))}
    changes: dict[str, int | None] = dict.fromkeys(rounds.keys() - unused.keys())
    changes |= {s: this_round for s, is_ours in unused.items() if is_ours and s not in rounds}
    if changes:
        rows = [{"snapshot": s, "condemned_in": mark} for s, mark in changes.items()]
        db.execute(update(snapshots).where(_THIS), rows)
    condemned = {s: mark for s, mark in (rounds | changes).items() if mark}

    heeded = db.execute(select(func.min(leases.c.heeded_round))).scalar_one()
    for snapshot_id in [s for s, mark in condemned.items() if mark <= heeded][:_REMOVALS_AT_ONCE]:
        _remove(db, snapshot_id)
        del condemned[snapshot_id]
    present = select(snapshots.c.id).where(_THIS)
    gone = {s for s in watched - condemned.keys() if not db.scalar(present, {"snapshot": s})}
    return SweepResult(this_round, set(condemned), gone)


def _is_ours(maker: Column[str], node: str) -> ColumnElement[bool]:
    """Only a row's maker may condemn the row, since a new row may not be in a lease yet."""
    return (maker == node) | maker.not_in(select(leases.c.node))


def _is_used(snapshot: Column[str]) -> ColumnElement[bool]:
    return _is_needed(snapshot) | is_held(snapshot)


def _is_needed(snapshot: Column[str]) -> ColumnElement[bool]:
    as_build = exists().where(builds.c.snapshot_id == snapshot)
    as_state = exists().where(sandboxes.c.snapshot_id == snapshot)
    as_origin = exists().where(sandboxes.c.origin_id == snapshot)
    return as_build | as_state | as_origin | is_kept_version(snapshot)


def _drop_manifests(db: Connection, node: str, keys: Sequence[str]) -> Sequence[str]:
    """Returns the snapshots of those that are dropped."""
    this = manifests.c
    stale = this.key.in_(keys), ~is_state_of(this.subject_id, this.snapshot_id), ~is_held(this.key)
    drop = delete(manifests).where(*stale, _is_ours(this.node, node))
    dropped = db.execute(drop.returning(this.key, this.snapshot_id)).all()
    discard(db, DeletionOrder.MANIFEST, [key for key, _ in dropped])
    return [snapshot_id for _, snapshot_id in dropped]


def _is_old_step() -> ColumnElement[bool]:
    age = case((_STEP_HAS_MEMORY, _MEMORY_CACHE_SECONDS), else_=CACHE_SECONDS)
    return step_cache.c.used_at < time.time() - age


def _due_steps(db: Connection) -> tuple[Sequence[str], Sequence[str]]:
    step = step_cache.c.snapshot_id
    due = db.execute(select(step, _STEP_HAS_MEMORY).where(~_is_needed(step), _is_old_step())).all()
    if not due:
        return (), ()
    of_templates = select(builds.c.snapshot_id).where(builds.c.sandbox_id.is_(None))
    built_on = set(db.scalars(select(with_ancestors(snapshots.c.id.in_(of_templates), false()))))
    kept = {each for each, has_memory in due if each in built_on and not has_memory}
    return [each for each, _ in due if each not in kept], list(kept)


def _expire_steps(db: Connection, suspects: Suspects) -> Sequence[str]:
    """Returns the snapshots of the steps that are dropped."""
    step = step_cache.c.snapshot_id
    # The steps that stay are not traced again until they are next due.
    kept = update(step_cache).where(step.in_(suspects.kept_steps), _is_old_step())
    db.execute(kept.values(used_at=time.time()))
    due = step.in_(suspects.due_steps), _is_old_step(), ~_is_used(step)
    return db.scalars(delete(step_cache).where(*due).returning(step)).all()


def _was_just_found() -> ColumnElement[bool]:
    return step_cache.c.used_at > time.time() - _FOUND_STEP_SECONDS


def spare_file_ids(db: Connection) -> set[str]:
    """The files of snapshots that at most the step cache keeps."""
    link = snapshot_files.c
    just_found = select(step_cache.c.snapshot_id).where(_was_just_found())
    is_wanted = _is_used(link.snapshot_id) | link.snapshot_id.in_(just_found)
    return set(db.scalars(select(link.file_id).except_(select(link.file_id).where(is_wanted))))


def forget_steps(db: Connection, file_id: str) -> None:
    """Drop the cached steps that have this file, so that it is collected if nothing uses it."""
    having = select(snapshot_files.c.snapshot_id).filter_by(file_id=file_id)
    db.execute(delete(step_cache).where(step_cache.c.snapshot_id.in_(having), ~_was_just_found()))


def _unused(db: Connection, node: str, suspects: Sequence[str]) -> dict[str, bool]:
    """The suspects and condemned snapshots that are unused, and whether `node` may condemn."""
    this = snapshots.c
    is_unused = and_(
        this.id.in_(suspects) | (this.condemned_in > 0), *_UNCACHED, ~_is_used(this.id)
    )
    found = db.execute(select(this.id, _is_ours(this.node, node)).where(is_unused)).all()
    descends = this.id.in_(select(with_descendants(is_unused).c.id))
    needed = needed_ancestors(db, descends & _is_used(this.id)) if found else set()
    return {snapshot_id: is_ours for snapshot_id, is_ours in found if snapshot_id not in needed}


def _remove(db: Connection, snapshot_id: str) -> None:
    this = {"snapshot": snapshot_id}
    db.execute(_REPARENT, {**this, "parent_id": db.scalar(_GRANDPARENT, this)})
    db.execute(_UNLINK, this)
    db.execute(_DELETE, this)
    db.info[DELETED_SECRETS] = True
