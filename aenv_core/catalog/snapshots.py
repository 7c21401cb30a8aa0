"""Queries on stored files, snapshots and the step cache."""

import time
from collections.abc import Iterable

from pydantic import TypeAdapter
from sqlalchemy import Connection, delete, insert, select

from aenv_core.catalog.schema import files, snapshots, step_cache
from aenv_core.model.errors import NotFoundError
from aenv_core.model.snapshot import Snapshot, StoredFile

_SNAPSHOT = TypeAdapter(Snapshot)


def add_file(db: Connection, file: StoredFile, image_key: str | None) -> None:
    db.execute(
        insert(files).values(id=file.id, format=file.format, size=file.size, image_key=image_key)
    )


def file_ids(db: Connection) -> set[str]:
    return set(db.scalars(select(files.c.id)))


def find_image(db: Connection, key: str) -> StoredFile | None:
    row = db.execute(select(files).where(files.c.image_key == key)).first()
    return StoredFile(row.id, row.format, row.size) if row else None


def forget_image(db: Connection, key: str) -> None:
    db.execute(files.update().where(files.c.image_key == key).values(image_key=None))


def get_snapshot(db: Connection, snapshot_id: str) -> Snapshot:
    query = select(snapshots.c.content).where(snapshots.c.id == snapshot_id)
    if (content := db.scalar(query)) is None:
        raise NotFoundError(f"snapshot {snapshot_id} was not found")
    return _SNAPSHOT.validate_python(content)


def find_step(db: Connection, owner: str, key: str) -> Snapshot | None:
    snapshot_id = db.scalar(select(step_cache.c.snapshot_id).filter_by(owner=owner, key=key))
    return get_snapshot(db, snapshot_id) if snapshot_id else None


def add_snapshot(
    db: Connection,
    owner: str,
    node: str,
    snapshot: Snapshot,
    parent_id: str | None,
    new_files: Iterable[StoredFile],
) -> None:
    for file in new_files:
        add_file(db, file, None)
    row = {
        "id": snapshot.id,
        "owner": owner,
        "node": node,
        "parent_id": parent_id,
        "content": _SNAPSHOT.dump_python(snapshot, mode="json"),
        "created_at": time.time(),
    }
    db.execute(insert(snapshots), row)


def set_step(db: Connection, owner: str, key: str, snapshot_id: str) -> None:
    db.execute(delete(step_cache).filter_by(owner=owner, key=key))
    db.execute(insert(step_cache).values(owner=owner, key=key, snapshot_id=snapshot_id))
