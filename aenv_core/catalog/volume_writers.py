"""Keeps volumes in step with their writers' rows, in the transactions that change those rows."""

from collections.abc import Iterator

from sqlalchemy import Connection

from aenv_core.catalog import volumes
from aenv_core.catalog.snapshots import get_snapshot
from aenv_core.catalog.stored import lock
from aenv_core.model.errors import ConflictError
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.snapshot import StoredFile
from aenv_core.model.volume import Volume


def _disks(db: Connection, snapshot_id: str) -> Iterator[tuple[Volume | None, StoredFile]]:
    """The snapshot's writable disks, each with its volume if that exists."""
    lock(db)
    snapshot = get_snapshot(db, snapshot_id)
    for mount in snapshot.volumes:
        if not mount.read_only:
            yield volumes.find(db, mount.volume_id), snapshot.files[mount.role]


def claim(db: Connection, sandbox: Sandbox, snapshot_id: str) -> None:
    """Make a new sandbox the writer of the volumes that it has cloned. Raises ConflictError."""
    for volume, disk in _disks(db, snapshot_id):
        if volume:
            volumes.require_writable(volume)
        if not volume or volumes.disk_of(db, volume) != disk:
            raise ConflictError("a volume was changed while the sandbox started: try again")
        volumes.change(db, volume.id, writer_id=sandbox.id, is_saved=False)


def claim_again(db: Connection, sandbox: Sandbox, snapshot_id: str) -> None:
    """For a paused sandbox in a rebuilt catalog. It gets no volume that has changed since."""
    assert sandbox.pause
    for volume, disk in _disks(db, snapshot_id):
        if not volume or volume.writer:
            continue
        is_same = volumes.disk_of(db, volume) == disk
        # With the same disk, a volume that is not saved shows that the sandbox has run since.
        if volume.is_saved if is_same else volume.changed_at <= sandbox.pause.since:
            volumes.set_disk(db, sandbox.node, volume, disk)
            volumes.change(db, volume.id, writer_id=sandbox.id, is_saved=True)


def note_machine(db: Connection, sandbox: Sandbox, snapshot_id: str) -> None:
    """The sandbox has a machine, so it may write more than its volumes' versions hold."""
    for volume, _ in _disks(db, snapshot_id):
        if not volume or volume.writer != sandbox.id:
            raise ConflictError("a volume of the sandbox has changed since the sandbox's pause")
        if volume.is_saved:
            volumes.change(db, volume.id, is_saved=False)


def take_disks(db: Connection, sandbox_id: str, node: str, snapshot_id: str, is_all: bool) -> None:
    """Make the snapshot's disks the next versions. With `is_all`, the writer writes no more."""
    for volume, disk in _disks(db, snapshot_id):
        if volume and volume.writer == sandbox_id:
            volumes.set_disk(db, node, volume, disk)
            if is_all and not volume.is_saved:
                volumes.change(db, volume.id, is_saved=True)
