"""Queries on volumes. `volume_writers` has those that go with a change of a sandbox's row."""

import time
from collections.abc import Sequence
from typing import Any

from sqlalchemy import Connection, Row, bindparam, delete, exists, insert, select, update

from aenv_core.catalog.schema import api_keys, nodes, sandboxes, snapshots, to_datetime
from aenv_core.catalog.snapshots import add_snapshot, get_snapshot
from aenv_core.catalog.stored import lock
from aenv_core.catalog.volume_table import volumes
from aenv_core.ids import new_id
from aenv_core.model.errors import (
    AlreadyExistsError,
    ConflictError,
    NotFoundError,
    UnauthenticatedError,
)
from aenv_core.model.snapshot import Snapshot, StartSettings, StoredFile
from aenv_core.model.volume import VOLUME, Volume

_HAS_NODE = exists().where(nodes.c.name == snapshots.c.node, ~nodes.c.is_lost)
_DESCRIBED = select(
    volumes,
    snapshots.c.node,
    snapshots.c.stored,
    exists().where(sandboxes.c.id == volumes.c.writer_id).label("has_writer"),
    (~snapshots.c.stored & exists(select(nodes.c.name).correlate(None)) & ~_HAS_NODE).label(
        "is_stranded"
    ),
).join(snapshots, snapshots.c.id == volumes.c.snapshot_id)
# Built once, since it is on the path of every create with a volume.
_NAMED = _DESCRIBED.where(
    volumes.c.owner == bindparam("owner"),
    (volumes.c.id == bindparam("volume")) | (volumes.c.name == bindparam("volume")),
)


def _volume(row: Row[Any]) -> Volume:
    lost = None
    if not (row.is_saved or row.has_writer):
        writer = f"sandbox {row.writer_id}" if row.writer_id else "a sandbox"
        lost = f"{writer} ended before its last writes were saved"
    elif row.is_stranded and not row.has_writer:
        lost = f"node {row.node} was lost before the last writes reached the store"
    return Volume(
        *(row.id, row.owner, row.name, row.size_mb, row.read_only, row.vmm),
        *(to_datetime(row.created_at), to_datetime(row.changed_at), row.snapshot_id),
        writer=row.writer_id if row.has_writer else None,
        is_saved=row.is_saved,
        lost_writes=lost,
    )


def _row(db: Connection, owner: str, volume: str) -> Row[Any]:
    if not (row := db.execute(_NAMED, {"owner": owner, "volume": volume}).first()):
        raise NotFoundError(f"volume {volume[:80]!r} was not found")
    return row


def get(db: Connection, owner: str, volume: str) -> Volume:
    """By its id or its name."""
    return _volume(_row(db, owner, volume))


def find(db: Connection, volume_id: str) -> Volume | None:
    row = db.execute(_DESCRIBED.where(volumes.c.id == volume_id)).first()
    return _volume(row) if row else None


def of_owner(db: Connection, owner: str) -> list[Volume]:
    rows = db.execute(_DESCRIBED.where(volumes.c.owner == owner))
    return sorted(map(_volume, rows), key=lambda volume: volume.name)


def placed(db: Connection, owner: str, volume: str) -> tuple[Volume, str, bool]:
    """The volume, the node that made its present version, and whether the store has that too."""
    row = _row(db, owner, volume)
    return _volume(row), row.node, row.stored


def key_digest(db: Connection, owner: str) -> str:
    """Empty for the key that is not in the catalog. Raises UnauthenticatedError if revoked."""
    row = db.execute(select(api_keys).filter_by(name=owner)).first()
    if row and row.revoked_at:
        raise UnauthenticatedError("the volume's API key has been revoked")
    return row.digest if row else ""


def require_whole(volume: Volume) -> None:
    if volume.lost_writes:
        raise ConflictError(
            f"volume {volume.name} has lost writes: {volume.lost_writes}. "
            f"To use what is left, run: aenv volume accept-loss {volume.name}"
        )


def require_no_writer(volume: Volume) -> None:
    if volume.writer:
        raise ConflictError(
            f"sandbox {volume.writer} has volume {volume.name} mounted writable: "
            "work through that sandbox, or kill it first"
        )


def require_writable(volume: Volume) -> None:
    require_whole(volume)
    require_no_writer(volume)
    if volume.read_only:
        raise ConflictError(f"volume {volume.name} is read-only")


def require_free_name(db: Connection, owner: str, name: str) -> None:
    if db.execute(_NAMED, {"owner": owner, "volume": name}).first():
        raise AlreadyExistsError(f"volume {name} exists")


def change(db: Connection, volume_id: str, **values: object) -> None:
    """Each change needs a new manifest in the store."""
    values |= {"revision": volumes.c.revision + 1, "published": False}
    db.execute(update(volumes).filter_by(id=volume_id).values(values))


def disk_of(db: Connection, volume: Volume) -> StoredFile:
    return get_snapshot(db, volume.snapshot_id).files[VOLUME + volume.id]


def _add_version(db: Connection, node: str, volume: Volume, disk: StoredFile) -> str:
    version = Snapshot(new_id(), {VOLUME + volume.id: disk}, StartSettings(), volume.vmm)
    add_snapshot(db, volume.owner, node, version, [volume.snapshot_id], ())
    return version.id


def set_disk(db: Connection, node: str, volume: Volume, disk: StoredFile) -> None:
    """Make the disk the volume's present version. A snapshot must have the disk already."""
    if disk != disk_of(db, volume):
        version = _add_version(db, node, volume, disk)
        change(db, volume.id, snapshot_id=version, changed_at=time.time())


def insert_row(db: Connection, volume: Volume, **values: object) -> None:
    row = {
        **{name: getattr(volume, name) for name in ("id", "owner", "name", "size_mb", "vmm")},
        **{name: getattr(volume, name) for name in ("read_only", "snapshot_id", "is_saved")},
        "created_at": volume.created_at.timestamp(),
        "changed_at": volume.changed_at.timestamp(),
        "revision": 0,
        "published": False,
    }
    db.execute(insert(volumes), row | values)


def add(db: Connection, node: str, volume: Volume, disk: StoredFile) -> Volume:
    lock(db)
    if not find(db, volume.id):
        require_free_name(db, volume.owner, volume.name)
        insert_row(db, volume, snapshot_id=_add_version(db, node, volume, disk))
    return get(db, volume.owner, volume.id)


def replace_disk(db: Connection, node: str, earlier: Volume, disk: StoredFile) -> Volume | None:
    """`set_disk`, for a disk that was made from `earlier`. None if that version is outdated."""
    lock(db)
    volume = get(db, earlier.owner, earlier.id)
    if volume.snapshot_id != earlier.snapshot_id:
        return volume if disk_of(db, volume) == disk else None  # the query may run twice
    require_writable(volume)
    set_disk(db, node, volume, disk)
    return get(db, volume.owner, volume.id)


def set_read_only(db: Connection, owner: str, name: str, read_only: bool) -> Volume:
    lock(db)
    require_no_writer(volume := get(db, owner, name))
    change(db, volume.id, read_only=read_only)
    return get(db, owner, volume.id)


def accept_loss(db: Connection, owner: str, name: str) -> Volume:
    lock(db)
    row = _row(db, owner, name)
    if _volume(row).lost_writes:
        if row.is_stranded and not row.stored_id:
            raise ConflictError(f"the store has nothing of volume {row.name}: delete it")
        left = row.stored_id if row.is_stranded else row.snapshot_id
        change(db, row.id, snapshot_id=left, is_saved=True, writer_id=None)
    return get(db, owner, row.id)


def remove(db: Connection, owner: str, name: str) -> None:
    lock(db)
    require_no_writer(volume := get(db, owner, name))
    db.execute(delete(volumes).filter_by(id=volume.id))


def unpublished(db: Connection, node: str) -> Sequence[tuple[Volume, int]]:
    """The volumes that this node can publish, each with its revision."""
    can_store = (snapshots.c.node == node) | snapshots.c.stored
    rows = db.execute(_DESCRIBED.where(~volumes.c.published, can_store))
    return [(_volume(row), row.revision) for row in rows]


def mark_published(db: Connection, volume: Volume, revision: int) -> None:
    lock(db)
    is_present = volumes.c.id == volume.id, volumes.c.revision == revision
    db.execute(update(volumes).where(*is_present).values(published=True))


def mark_stored(db: Connection, volume: Volume) -> None:
    """Keep this version, which is in the store, unless a later one is kept."""
    lock(db)
    made_at = select(snapshots.c.created_at).filter_by(id=volume.snapshot_id).scalar_subquery()
    is_later = exists().where(
        snapshots.c.id == volumes.c.stored_id, snapshots.c.created_at > made_at
    )
    is_present = volumes.c.snapshot_id == volume.snapshot_id
    which = update(volumes).where(volumes.c.id == volume.id, is_present | ~is_later)
    db.execute(which.values(stored_id=volume.snapshot_id))
