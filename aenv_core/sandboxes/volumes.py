"""Saves what a sandbox has written to its volumes: when asked, and at the sandbox's end.

A pause needs nothing from here. Its snapshot has the disks, and the catalog takes them from there.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import ExitStack

from aenv_core.catalog import sandboxes as queries
from aenv_core.catalog import volume_writers
from aenv_core.host.tasks import Tasks
from aenv_core.model.errors import AenvError, ConflictError, InvalidRequestError
from aenv_core.model.record import Record
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.volume import MountRequest
from aenv_core.sandboxes.live import LiveSandbox
from aenv_core.sandboxes.rows import SandboxRows
from aenv_core.sandboxes.states import State
from aenv_core.snapshots.service import SnapshotService
from aenv_core.volumes.publisher import VolumePublisher
from aenv_core.volumes.saving import VolumeCopies, copy_volumes, save_volumes

logger = logging.getLogger(__name__)


def refuse_writer(sandbox: Sandbox, action: str) -> None:
    """A copy would be a second writer, and a rollback would undo writes."""
    for mount in sandbox.volumes:
        if not mount.read_only:
            raise ConflictError(
                f"sandbox {sandbox.id} has volume {mount.name} mounted writable, "
                f"so it cannot be {action}"
            )


def require_mounted(parent: Sandbox, asked: Sequence[MountRequest]) -> None:
    """A fork's labels may repeat its parent's mounts, and can add none."""
    own = {(mount.name, mount.path) for mount in parent.volumes}
    for mount in asked:
        if (mount.name, mount.path) not in own:
            raise InvalidRequestError(
                f"a fork has its parent's volumes, and cannot mount {mount.name[:80]!r}"
            )


def publish_change(
    tasks: Tasks, rows: SandboxRows, publisher: VolumePublisher, sandbox: LiveSandbox, _: State
) -> None:
    """Watches transitions, since any of a writer's may have changed its volumes."""

    async def wake() -> None:
        if ending := rows.final_records.get(sandbox.id):
            await asyncio.wait([ending])
        await publisher.wake()

    if sandbox.record.writes_volumes:
        tasks.spawn(wake())


async def save_now(sandbox: LiveSandbox, snapshots: SnapshotService, rows: SandboxRows) -> None:
    """The caller must hold the sandbox's lock, so that the versions follow in order."""
    record, instance = sandbox.record, sandbox.state.instance
    if not (instance and record.writes_volumes):
        return
    with ExitStack() as held:
        if access := sandbox.members[0].access:
            held.enter_context(access.saving())
        saved = await save_volumes(snapshots, instance.members[0], record.owner, held)
        await rows.run(volume_writers.take_disks, record.id, record.node, saved.id, False)
    await rows.sync()


async def copy_at_end(sandbox: LiveSandbox, snapshots: SnapshotService) -> VolumeCopies | None:
    """None if there is nothing to copy, or if the copy fails: the volumes then show their loss."""
    if not (sandbox.record.writes_volumes and (instance := sandbox.state.instance)):
        return None
    try:
        return await copy_volumes(snapshots, instance.members[0])
    except AenvError as error:
        logger.error("The volumes of sandbox %s have lost writes: %s", sandbox.id, error)
        return None


async def remove_writer(rows: SandboxRows, copies: VolumeCopies, record: Record) -> None:
    """Remove the sandbox's row, and give its volumes the copies. Can be repeated if it fails."""
    with ExitStack() as held:
        saved = await copies.to_snapshot(record.owner, held)
        await rows.run(queries.remove, record, saved.id)
    await rows.sync()
    await copies.aclose()
