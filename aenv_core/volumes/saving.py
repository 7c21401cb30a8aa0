"""Copies of a machine's writable volumes, which the catalog can make the next versions."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack, ExitStack
from dataclasses import dataclass
from pathlib import Path

from aenv_core.machines import volume_disks
from aenv_core.machines.instance import Instance
from aenv_core.model.snapshot import EXT4, Snapshot, StartSettings
from aenv_core.snapshots.service import Draft, SnapshotService


@dataclass(frozen=True)
class VolumeCopies:
    _snapshots: SnapshotService
    _origin: Snapshot
    _paths: Mapping[str, Path]

    async def to_snapshot(self, owner: str, held: ExitStack) -> Snapshot:
        """A durable snapshot of only these disks. After a failure, this can be called again."""
        snapshots, origin = self._snapshots, self._origin
        mounts = tuple(mount for mount in origin.volumes if not mount.read_only)
        async with AsyncExitStack() as unused:
            stem = snapshots.volume.private / snapshots.volume.new_name()
            paths = volume_disks.hold_writable(stem, origin, unused)
            await volume_disks.clone_all(self._paths, paths)
            drafts = {role: Draft(path, EXT4) for role, path in paths.items()}
            base = Snapshot("", {}, StartSettings(), origin.vmm, volumes=mounts)
            return await snapshots.add(owner, base, drafts, held)

    async def aclose(self) -> None:
        for path in self._paths.values():
            await asyncio.to_thread(path.unlink, missing_ok=True)


async def copy_volumes(snapshots: SnapshotService, instance: Instance) -> VolumeCopies:
    """Leaves the machine frozen. The caller must close the copies."""
    stem = snapshots.volume.private / snapshots.volume.new_name()
    paths = volume_disks.beside(stem, instance.snapshot)
    copies = VolumeCopies(snapshots, instance.snapshot, paths)
    try:
        await instance.copy_volumes(paths)
    except BaseException:
        await copies.aclose()
        raise
    return copies


async def save_volumes(
    snapshots: SnapshotService, instance: Instance, owner: str, held: ExitStack
) -> Snapshot:
    """A snapshot of the writable volumes of a machine that goes on, and stays as it was."""
    async with AsyncExitStack() as unused:
        was_running = not instance.is_frozen
        try:
            if was_running:
                await instance.flush()
                await instance.freeze()
            copies = await copy_volumes(snapshots, instance)
            unused.push_async_callback(copies.aclose)
        finally:
            if was_running:
                await instance.thaw_or_lose()
        return await copies.to_snapshot(owner, held)
