"""Queries on stored files, snapshots and the step cache."""

import time
from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from aenv_core.catalog.schema import files, snapshot_files, snapshots, step_cache
from aenv_core.model.errors import NotFoundError
from aenv_core.model.snapshot import Snapshot, StoredFile

_SNAPSHOT = TypeAdapter(Snapshot)
# Built once, since they are on the path of every pause, snapshot and fork.
_ADD_FILE, _ADD_SNAPSHOT, _LINK = insert(files), insert(snapshots), insert(snapshot_files)
_OWN = select(snapshots.c.id).filter_by(id=bindparam("id"), owner=bindparam("owner"))


def add_files(db: Connection, new: Iterable[StoredFile], image_key: str | None = None) -> None:
    common = {"image_key": image_key, "used_at": time.time()}
    if rows := [{"id": f.id, "format": f.format, "size": f.size, **common} for f in new]:
        db.execute(_ADD_FILE, rows)


def file_ids(db: Connection) -> set[str]:
    return set(db.scalars(select(files.c.id)).all())


def has_file(db: Connection, file_id: str) -> bool:
    return db.scalar(select(files.c.id).filter_by(id=file_id)) is not None


def stored_file_ids(db: Connection) -> set[str]:
    """Those of snapshots that are whole in the store."""
    links = select(snapshot_files.c.file_id).join(snapshots).where(snapshots.c.stored)
    return set(db.scalars(links).all())


def find_image(db: Connection, key: str) -> StoredFile | None:
    """Counts as a use, which keeps it until its finder holds it."""
    db.execute(update(files).filter_by(image_key=key).values(used_at=time.time()))
    row = db.execute(select(files).filter_by(image_key=key)).first()
    return StoredFile(row.id, row.format, row.size) if row else None


def forget_image(db: Connection, key: str) -> None:
    db.execute(update(files).filter_by(image_key=key).values(image_key=None))


def get_snapshot(db: Connection, snapshot_id: str) -> Snapshot:
    query = select(snapshots.c.content).where(snapshots.c.id == snapshot_id)
    if (content := db.scalar(query)) is None:
        raise NotFoundError(f"snapshot {snapshot_id} was not found")
    return _SNAPSHOT.validate_python(content)


def find_step(db: Connection, owner: str, key: str) -> Snapshot | None:
    """Counts as a use, which keeps it until its finder holds it."""
    db.execute(update(step_cache).filter_by(owner=owner, key=key).values(used_at=time.time()))
    snapshot_id = db.scalar(select(step_cache.c.snapshot_id).filter_by(owner=owner, key=key))
    return get_snapshot(db, snapshot_id) if snapshot_id else None


def add_snapshot(
    db: Connection,
    owner: str,
    node: str,
    snapshot: Snapshot,
    parents: Sequence[str],
    new_files: Iterable[StoredFile],
) -> None:
    """Only the same owner's snapshot can be its parent, so no two owners share a page."""
    add_files(db, new_files)
    own = (parent for parent in parents if db.scalar(_OWN, {"id": parent, "owner": owner}))
    row = {
        "id": snapshot.id,
        "owner": owner,
        "node": node,
        "parent_id": next(own, None),
        "has_memory": bool(snapshot.memory),
        "stored": False,
        "content": _SNAPSHOT.dump_python(snapshot, mode="json"),
        "created_at": time.time(),
    }
    db.execute(_ADD_SNAPSHOT, row)
    if links := [{"snapshot_id": snapshot.id, "file_id": f.id} for f in {*snapshot.files.values()}]:
        db.execute(_LINK, links)


def set_step(db: Connection, owner: str, key: str, snapshot_id: str) -> None:
    db.execute(delete(step_cache).filter_by(owner=owner, key=key))
    row = {"owner": owner, "key": key, "snapshot_id": snapshot_id, "used_at": time.time()}
    db.execute(insert(step_cache), row)
