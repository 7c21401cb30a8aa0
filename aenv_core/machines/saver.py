"""Turns an instance into a snapshot."""

import asyncio
import shutil
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack
from dataclasses import replace
from pathlib import Path

from aenv_core.host.cpu import this_cpu
from aenv_core.host.files import error_kind
from aenv_core.machines import volume_disks
from aenv_core.machines.admission import Admission
from aenv_core.machines.group import InstanceGroup, Machines
from aenv_core.model.errors import UnsupportedError
from aenv_core.model.machine import Capabilities, Resources
from aenv_core.model.snapshot import EXT4, MEMORY, PRIVATE, Snapshot, StoredFile, member_role
from aenv_core.snapshots.service import Draft, SnapshotService
from aenv_core.snapshots.writeback import early_writeback


class Saver:
    def __init__(
        self, snapshots: SnapshotService, admission: Admission, capabilities: Capabilities
    ) -> None:
        self._snapshots = snapshots
        self._admission = admission
        self.cannot_save_memory = capabilities.cannot_save_memory

    async def save(
        self,
        instance: Machines,
        owner: str,
        base: Snapshot,
        held: ExitStack,
        *,
        memory_of: Resources | None,
        disk_role: str = PRIVATE,
        parents: Sequence[str] = (),
        durable: bool = True,
    ) -> Snapshot:
        """A snapshot like `base`, with the instance's disk, and with `memory_of` also its memory.

        The instance stays as it was. The snapshot is not collected until `held` closes.
        """
        if memory_of and self.cannot_save_memory:
            raise UnsupportedError(f"this node cannot save memory: {self.cannot_save_memory}")
        held.enter_context(self._snapshots.hold(instance.snapshot))  # its sandbox may end meanwhile
        # A dump that filled the host's disk would cost other sandboxes their writes.
        dumped = instance.members if memory_of else ()
        needed = sum([(await member.machine.usage()).unsaved_bytes for member in dumped])
        folder = self._snapshots.volume.private / self._snapshots.volume.new_name()
        reusable = AsyncExitStack()
        try:
            earlier = [await self._snapshots.local_memory(m.last_saved, reusable) for m in dumped]
            with self._admission.writing(needed >> 20):
                drafts, reused = await _save(instance, folder, disk_role, earlier, durable)
            cpu, error = this_cpu() if memory_of else None, instance.storage_error
            trusted = min(member.trusted for member in instance.members)
            snapshot = replace(
                base, resources=memory_of, storage_error=error, cpu=cpu, trusted=trusted
            )
            snapshot = replace(snapshot, volumes_in_memory=len(base.volumes))
            snapshot = await self._snapshots.add(
                owner,
                replace(snapshot, files={**base.files, **reused}),
                drafts,
                held,
                parents=[*parents, base.id],
                durable=durable,
            )
            for member, part in zip(dumped, snapshot.parts(), strict=False):
                member.last_saved = part
            return snapshot
        except OSError as error:
            raise error_kind(error)(f"cannot save the sandbox on this node: {error}") from error
        finally:
            await reusable.aclose()
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)


async def _save(
    instance: Machines,
    folder: Path,
    disk_role: str,
    earlier: Sequence[Mapping[str, Path]],
    durable: bool,
) -> tuple[dict[str, Draft], dict[str, StoredFile]]:
    """The new files, and those of earlier saves that serve again, by role.

    `earlier` has each member's last memory files, or is empty if no memory is to be saved.
    """
    folders = [folder / str(index) for index in range(len(instance.members))]
    for own in folders:
        await asyncio.to_thread((own / "memory").mkdir, parents=True)
    targets = [
        (own / "disk", own / "memory", earlier[index]) if earlier else (own / "disk", None, {})
        for index, own in enumerate(folders)
    ]
    with early_writeback([memory for _, memory, _ in targets if memory and durable]):
        if isinstance(instance, InstanceGroup):
            formats = await instance.save(targets)
        else:
            formats = [await instance.save(*targets[0])]
    drafts, reused = {}, {}
    for index, (own, member) in enumerate(zip(folders, instance.members, strict=True)):
        drafts[member_role(index, disk_role)] = Draft(own / "disk", EXT4)
        for role, path in volume_disks.beside(own / "disk", member.snapshot).items():
            drafts[role] = Draft(path, EXT4)
        for name, kind in formats[index].items():
            role, path = member_role(index, MEMORY + name), own / "memory" / name
            if name in earlier[index] and not path.exists():
                reused[role] = member.last_saved.memory[name]
            else:
                drafts[role] = Draft(path, kind)
    return drafts, reused
