"""Restores containers, and checks that a new save can be restored. All calls block."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from aenv_container import processes
from aenv_container.criu.holders import Holders
from aenv_container.criu.obstacles import unrestorable
from aenv_container.criu.pack import read_index
from aenv_container.criu.restore import RestoreError, restore
from aenv_container.criu.tracking import WriteTracking
from aenv_container.criu.worker import Criu
from aenv_container.guest_network import addressed_like
from aenv_container.launch import Launcher
from aenv_container.members import MemberRecord
from aenv_container.memory_limits import (
    HEADROOM,
    host_memory,
    lower_limit,
    needed_to_restore,
    restored_limit,
)
from aenv_container.private_disks import PrivateDisks
from aenv_container.sharing import SharedMemory
from aenv_container.volumes import volume_devices
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.files import clone
from aenv_core.host.mounts import opened_filesystem, sync_filesystem
from aenv_core.host.trials import lone_slot
from aenv_core.model.errors import CapacityError, UnsupportedError
from aenv_core.model.machine import Disks, MachineSpec, Membership, Resources

logger = logging.getLogger(__name__)


class _CheckPassedError(Exception):
    """Stops a restore check just before the copy would run."""


@dataclass(frozen=True)
class ContainerRestorer:
    criu: Criu | None
    launcher: Launcher
    savers: Cgroup
    disks: PrivateDisks
    cgroup_of: Callable[[str], Cgroup]
    holders: Holders

    def restore(
        self,
        spec: MachineSpec,
        devices: Mapping[str, Path],
        held: ExitStack,
        set_limits: Callable[[], None],
        tracking: WriteTracking,
    ) -> tuple[int, int]:
        """Returns the guest's pid and its shared bytes. `set_limits` limits its CPUs and pids.

        CRIU works in the guest's cgroup, so the guest's limits come last. `held` keeps the
        devices of its volumes, for the members that start later.
        """
        if not self.criu:
            raise UnsupportedError(
                "this node cannot restore memory: run `aenv setup`, then restart the server"
            )
        cgroup, limit = self.cgroup_of(spec.id), spec.resources.memory_mb << 20
        index = read_index(spec.memory)
        needed = needed_to_restore(index, limit)
        given = min(needed, max(host_memory()[1], limit + HEADROOM))
        cgroup.limit_memory(given)

        def confine() -> None:
            set_limits()
            shared = SharedMemory(cgroup, index.area_bytes if share else 0).estimate()
            lower_limit(cgroup, restored_limit(cgroup, index, limit, shared))
            if spec.membership:
                processes.freeze_restored(cgroup, self.savers)

        holders = spec.membership.volume_disks if spec.membership else {}
        volumes = {
            name: held.enter_context(self.disks.device_of(at)) for name, at in holders.items()
        } | volume_devices(devices)
        try:
            with self.holders.share(
                self.criu, spec, index, held, has_room=given == needed
            ) as share:
                places = index, cgroup, devices, volumes
                pid = restore(self.criu, self.launcher, spec, *places, confine, tracking, share)
                return pid, index.area_bytes if share else 0
        except RestoreError as error:
            if not cgroup.oom_kills():
                raise
            shortage = f"up to {needed >> 20} MiB of memory, and ran out with {given >> 20} MiB"
            logger.warning("Restoring container %s needs %s", spec.id, shortage)
            raise CapacityError(f"restoring the sandbox needs {shortage}") from error

    def check_restore(
        self,
        name: str,
        pid: int,
        disks: Disks,
        devices: Mapping[str, Path],
        member: MemberRecord,
        disk: Path,
        memory: Mapping[str, Path],
    ) -> None:
        """Raise CannotSaveError unless `disk` and `memory`, saved of that container, restore.

        The copy has disks of its own and no network, and is killed before it runs.
        """
        original, copy_id = self.cgroup_of(name), f"{name}-rehearsal"
        limit = original.memory_limit() - HEADROOM  # which the save has added
        cgroup, resources = self.cgroup_of(copy_id), Resources(1, limit >> 20, 1)

        def end() -> None:
            cgroup.freeze()
            cgroup.kill()
            raise _CheckPassedError

        with ExitStack() as stack:
            copies = {disks.private: _scratch_clone(stack, disk, disk, 0)}
            for holder in {*member.volume_disks.values()} - {disks.private}:
                with (
                    self.disks.device_of(holder) as device,
                    opened_filesystem("ext4", device) as root,
                ):
                    sync_filesystem(root)
                copies[holder] = _scratch_clone(stack, holder, disk, len(copies))
            disks = replace(disks, private=copies[disks.private])
            volumes = {volume: copies[at] for volume, at in member.volume_disks.items()}
            membership = Membership(member.address, volumes) if member.address else None
            slot = addressed_like(lone_slot(stack), pid)
            spec = MachineSpec(copy_id, resources, 1, disks, slot, memory, membership)
            private = stack.enter_context(self.disks.device_of(disks.private))
            held = stack.enter_context(ExitStack())
            stack.callback(cgroup.remove)
            cgroup.create(favoured=True)  # the original is frozen meanwhile
            try:
                with suppress(_CheckPassedError):
                    tracking = held.enter_context(closing(WriteTracking()))
                    self.restore(spec, {**devices, "private": private}, held, end, tracking)
            except RestoreError as error:
                raise unrestorable(original, error.pid, error.cause) from error
            except CapacityError as error:
                raise unrestorable(original, 0, str(error)) from error


def _scratch_clone(stack: ExitStack, source: Path, beside: Path, number: int) -> Path:
    copy = beside.with_name(f"{beside.name}.rehearsal{number}")
    stack.callback(copy.unlink, missing_ok=True)
    clone(source, copy)
    return copy
