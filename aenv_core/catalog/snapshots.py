"""Queries on stored files, snapshots and the step cache."""

import time
from collections.abc import Iterable, Sequence

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, exists, insert, select, update

from aenv_core.catalog.schema import files, snapshot_files, snapshots, step_cache
from aenv_core.catalog.stored import lock
from aenv_core.model.errors import NotFoundError
from aenv_core.model.snapshot import EXT4_LAYER, Snapshot, StoredFile

_SNAPSHOT = TypeAdapter(Snapshot)
# Built once, since they are on the path of every pause, snapshot and fork.
_ADD_FILE, _ADD_SNAPSHOT, _LINK = insert(files), insert(snapshots), insert(snapshot_files)
_OWN = select(snapshots.c.id).filter_by(id=bindparam("id"), owner=bindparam("owner"))
_STORED_LINKS = select(snapshot_files.c.file_id).join(snapshots).where(snapshots.c.stored)
_IS_LINKED = exists().where(snapshot_files.c.file_id == files.c.id)
# Longer than a build takes from finding an image to holding it.
_FOUND_IMAGE_SECONDS = 60


def add_files(
    db: Connection,
    new: Iterable[StoredFile],
    image_key: str | None = None,
    image_node: str | None = None,
) -> None:
    common = {"image_key": image_key, "image_node": image_node, "used_at": time.time()}
    if rows := [{"id": f.id, "format": f.format, "size": f.size, **common} for f in new]:
        db.execute(_ADD_FILE, rows)


def file_ids(db: Connection) -> set[str]:
    return set(db.scalars(select(files.c.id)).all())


def has_file(db: Connection, file_id: str) -> bool:
    return db.scalar(select(files.c.id).filter_by(id=file_id)) is not None


def stored_file_ids(db: Connection) -> set[str]:
    """The ids of the files of the snapshots that are wholly in the store."""
    return set(db.scalars(_STORED_LINKS).all())


def stored_layer_ids(db: Connection) -> set[str]:
    query = select(files.c.id).filter_by(format=EXT4_LAYER).where(files.c.id.in_(_STORED_LINKS))
    return set(db.scalars(query).all())


def forget_unused_images(db: Connection, node: str) -> None:
    """Lets collection take the node's image disks that no snapshot has, as after a failed build."""
    is_cold = files.c.used_at < time.time() - _FOUND_IMAGE_SECONDS
    unused = update(files).filter_by(image_node=node).where(is_cold, ~_IS_LINKED)
    db.execute(unused.where(files.c.image_key.is_not(None)).values(image_key=None))


def find_image(db: Connection, key: str, node: str) -> StoredFile | None:
    """An image's file: the node's own, or else a stored one. Marks it used, so that it stays."""
    is_own = files.c.image_node == node
    is_stored = _STORED_LINKS.where(snapshot_files.c.file_id == files.c.id).exists()
    query = select(files).filter_by(image_key=key).where(is_own | is_stored)
    if not (row := db.execute(query.order_by(is_own.desc()).limit(1)).first()):
        return None
    used = db.execute(update(files).filter_by(id=row.id).values(used_at=time.time())).rowcount
    return StoredFile(row.id, row.format, row.size) if used else None


def forget_image(db: Connection, file_id: str) -> None:
    db.execute(update(files).filter_by(id=file_id).values(image_key=None))


def get_snapshot(db: Connection, snapshot_id: str) -> Snapshot:
    query = select(snapshots.c.content).where(snapshots.c.id == snapshot_id)
    if (content := db.scalar(query)) is None:
        raise NotFoundError(f"snapshot {snapshot_id} was not found")
    return _SNAPSHOT.validate_python(content)


def find_step(db: Connection, owner: str, key: str, node: str) -> Snapshot | None:
    """A cached step: the node's own, or else a stored one. Marks it used, so that it stays."""
    lock(db)
    is_own = step_cache.c.node == node
    query = select(step_cache).filter_by(owner=owner, key=key).join(snapshots)
    query = query.where(is_own | snapshots.c.stored).order_by(is_own.desc())
    if not (row := db.execute(query.limit(1)).first()):
        return None
    this = update(step_cache).filter_by(owner=owner, key=key, node=row.node)
    db.execute(this.values(used_at=time.time()))
    return get_snapshot(db, row.snapshot_id)


def add_snapshot(
    db: Connection,
    owner: str,
    node: str,
    snapshot: Snapshot,
    parents: Sequence[str],
    new_files: Iterable[StoredFile],
) -> None:
    """The parent is the first of `parents` with the same owner, so owners share no page."""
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


def set_step(db: Connection, owner: str, key: str, node: str, snapshot_id: str) -> None:
    step = {"owner": owner, "key": key, "node": node}
    db.execute(delete(step_cache).filter_by(**step))
    db.execute(insert(step_cache), step | {"snapshot_id": snapshot_id, "used_at": time.time()})
