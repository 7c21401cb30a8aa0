"""Queries on what the store holds. Each blob has a row before it is written."""

import secrets
from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, exists, insert, literal, select, update

from aenv_core.catalog.schema import (
    builds,
    chunks,
    file_chunks,
    identity,
    manifests,
    sandboxes,
    snapshots,
)
from aenv_core.catalog.volume_table import is_kept_version, volumes


def catalog_id(db: Connection) -> str:
    return str(db.scalar(select(identity.c.id)))


def has_stored_anything(db: Connection) -> bool:
    return bool(db.scalar(select(exists().where(snapshots.c.stored))))


def lock(db: Connection) -> None:
    """Serialise changes of templates, claims of blobs and garbage collection, on all nodes."""
    db.execute(update(identity).values(round=identity.c.round))


def _link(db: Connection, file_id: str, names: Collection[str]) -> None:
    linked = select(file_chunks.c.chunk).filter_by(file_id=file_id)
    if new := {*names} - {*db.scalars(linked.where(file_chunks.c.chunk.in_(names)))}:
        db.execute(insert(file_chunks), [{"file_id": file_id, "chunk": name} for name in new])


def claim_chunks(db: Connection, file_id: str, names: Collection[str]) -> set[str]:
    """Returns those of the chunks that still exist, which now last as long as the file."""
    lock(db)
    kept = set(db.scalars(select(chunks.c.name).where(chunks.c.name.in_(names))))
    _link(db, file_id, kept)
    return kept


def name_chunks(
    db: Connection, file_id: str, digests: Collection[str]
) -> tuple[dict[str, str], set[str]]:
    """Claim a chunk for each digest. Returns the names by digest, and the digests that are new.

    A removed chunk's name is never used again, so a late deletion cannot hit a live chunk.
    """
    lock(db)
    rows = db.execute(select(chunks).where(chunks.c.digest.in_(digests)))
    names = {row.digest: row.name for row in rows}
    if new := {digest: digest + secrets.token_hex(8) for digest in {*digests} - names.keys()}:
        db.execute(insert(chunks), [{"digest": d, "name": name} for d, name in new.items()])
    names |= new
    _link(db, file_id, list(names.values()))
    return names, set(new)


def mark_stored(db: Connection, snapshot_id: str) -> None:
    db.execute(update(snapshots).filter_by(id=snapshot_id).values(stored=True))


def is_state_of(subject: ColumnElement[str], snapshot: ColumnElement[str]) -> ColumnElement[bool]:
    """Whether `snapshot` is the state of `subject`: a build, a volume or a saved sandbox."""
    paused = sandboxes.c.id == subject, sandboxes.c.machine_id.is_(None)
    as_build = exists().where(builds.c.id == subject, builds.c.snapshot_id == snapshot)
    as_volume = is_kept_version(snapshot, volumes.c.id == subject)
    return as_build | as_volume | exists().where(*paused, sandboxes.c.snapshot_id == snapshot)


def claim_manifest(db: Connection, key: str, node: str, subject_id: str, snapshot_id: str) -> bool:
    """Add a manifest's row. Returns False if its build or sandbox has gone, runs or has moved."""
    lock(db)
    has_moved = exists().where(
        sandboxes.c.id == subject_id, sandboxes.c.node.is_distinct_from(node)
    )
    if not db.scalar(select(is_state_of(literal(subject_id), literal(snapshot_id)) & ~has_moved)):
        return False
    if not db.execute(update(manifests).filter_by(key=key).values(node=node)).rowcount:
        row = {"key": key, "node": node, "subject_id": subject_id, "snapshot_id": snapshot_id}
        db.execute(insert(manifests), row)
    return True
