"""The kernel's side of one container. All calls block."""

import errno
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from aenv_container import clocks, processes
from aenv_container.criu.dump import DumpTarget
from aenv_container.criu.images import deleted_file_bytes
from aenv_container.criu.tracking import WriteTracking
from aenv_container.guest_network import has_outside_connections, has_tcp, unheld_group_port
from aenv_container.kills import KillCounter
from aenv_container.launch import AGENT_SOCKET
from aenv_container.members import Member
from aenv_container.peaks import PeakMeter
from aenv_container.saving import ContainerSaver
from aenv_container.sharing import SharedMemory
from aenv_container.volumes import Volumes, has_lost_writes
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.files import clone
from aenv_core.host.mounts import opened_filesystem, sync_filesystem, trim_filesystem
from aenv_core.host.namespaces import entered_network
from aenv_core.host.processes import wait_for_exit
from aenv_core.host.programs import SYSTEM_PATH
from aenv_core.model.errors import SaveLaterError
from aenv_core.model.group import Mount
from aenv_core.model.machine import OUT_OF_MEMORY, Reading, Resources, Usage
from aenv_core.model.volume import VolumeDisk

_EXIT_SECONDS = 30
_WORTH_RECLAIMING = 1 << 20
_OBSTACLE_PAUSES = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1)


@dataclass(frozen=True)
class Container:
    """A running container, as a `BlockingMachine`. Leaving a `with` block stops it."""

    AGENT_ADDRESS: ClassVar = f"\0{AGENT_SOCKET}"

    id: str
    pid: int
    pidfd: int
    cgroup: Cgroup
    disk: Path
    device: Path
    """The loop device that serves `disk`."""
    saver: ContainerSaver
    tracking: WriteTracking
    shared: SharedMemory
    peaks: PeakMeter
    kills: KillCounter
    resize: Callable[[Resources], None]
    favour: Callable[[bool], None]
    read_layers: Callable[[bytes], bytes]
    check_restore: Callable[[Path, Mapping[str, Path]], None]
    """Raises CannotSaveError unless a saved disk and memory restore."""
    member: Member
    volumes: Volumes
    handles: ExitStack
    """Closes this process's descriptors, `pidfd` included. The container runs on without them."""
    cleanup: ExitStack
    """Removes the container's cgroup and record."""
    give_disks: Callable[[Mapping[str, Path]], None] | None = None
    """Set for a blank."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop(keep_disk=False)

    def open_socket(self) -> socket.socket:
        with entered_network(self.pidfd):
            return socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)

    def why_it_ended(self) -> str:
        with suppress(OSError):
            kills = self.kills.read()
            if kills.last_was_own or kills.host:
                return OUT_OF_MEMORY if kills.last_was_own else "the host ran out of memory"
        return "its PID 1 was killed from the host"

    def usage(self) -> Usage:
        has_programs = not self.cgroup.is_thawed() and len(self.cgroup.processes()) > 1
        uses_tcp = has_programs and has_tcp(self.pid)
        return replace(
            self.cgroup.usage(),
            unsaved_bytes=processes.unsaved_bytes(self.cgroup),
            has_programs=has_programs,
            has_connections=uses_tcp and has_outside_connections(self.pid),
        )

    def measure(self) -> Reading:
        disk = os.statvfs(f"/proc/{self.pid}/root")
        kills, peak = self.kills.read(), self.peaks.read()
        return Reading(
            self.cgroup.cpu_seconds(),
            self.peaks.sample.used,
            self.peaks.sample.cached,
            (disk.f_blocks - disk.f_bfree) * disk.f_frsize,
            disk.f_blocks * disk.f_frsize,
            kills.own,
            kills.host,
            peak,
        )

    def has_lost_writes(self) -> bool:
        return has_lost_writes(self.device) or self.volumes.has_lost_writes()

    def mount_volume(self, disk: VolumeDisk) -> None:
        mount = disk.mount
        self.volumes.open([disk])
        device = self.volumes.records[mount.volume_id].device
        if self.give_disks:  # the launcher that waits beside a blank is quicker than a new one
            self.volumes.for_blank += [f"volume={device}:{mount.volume_id}", f"path={mount.path}"]
            return
        self.member.mount_from(device, Mount(mount.path, mount.volume_id, "", mount.read_only))
        self.member.write_record()

    def flush_volumes(self) -> None:
        """The container may have ended, since this process has the volumes mounted too."""
        if self.cgroup.is_thawed() and self.cgroup.processes():
            raise OSError(errno.EBUSY, "it is not frozen")
        self.volumes.flush()

    def flush(self) -> int:
        """Returns how many bytes are free on the private disk."""
        self.volumes.flush()
        with opened_filesystem("ext4", self.device) as root:
            try:
                sync_filesystem(root)
            finally:
                if self.has_lost_writes():
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            room = os.fstatvfs(root)
        return room.f_bavail * room.f_frsize

    def freeze(self) -> None:
        processes.freeze(self.cgroup)
        clocks.note_freeze(self.cgroup)

    def thaw(self) -> None:
        clocks.forget_freeze(self.cgroup)
        self.cgroup.thaw()

    def save(
        self, disk: Path, memory: Path | None, earlier: Mapping[str, Path] | None = None
    ) -> dict[str, str]:
        def keep_disk() -> None:
            # The disk has no journal, and its only writer is frozen, so a sync makes it consistent.
            # FIFREEZE would add long waits, and would outlast a crash of the server.
            free = self.flush()
            clone(self.disk, disk)
            if memory and deleted_file_bytes(memory) > min(_WORTH_RECLAIMING, free):
                _free_deleted_files(disk)

        if not memory:
            keep_disk()
            return {}
        check, shared = partial(self.check_restore, disk), self.shared.estimate()
        target = DumpTarget(memory, keep_disk, check, self.tracking, earlier or {}, shared)
        for pause in () if self.member.record.address else _OBSTACLE_PAUSES:
            with suppress(SaveLaterError):  # raised before the disk is kept
                return self.save_memory(target)
            for image in list(memory.iterdir()):
                image.unlink()
            self.thaw()
            time.sleep(pause)
            self.freeze()
        return self.save_memory(target)

    def save_memory(self, target: DumpTarget) -> dict[str, str]:
        if self.cgroup.is_thawed():
            raise OSError(errno.EBUSY, "it is not frozen")
        if self.member.record.address and (port := unheld_group_port(self.pid)):
            raise SaveLaterError(
                f"the sandbox cannot be saved: a connection from another member to port {port} "
                "is not yet accepted, or is closed with data still to send"
            )
        return self.saver.save(self.id, self.pid, self.cgroup, target)

    def let_go(self) -> None:
        self.handles.close()

    def stop(self, *, keep_disk: bool) -> OSError | None:
        with self.handles, self.cleanup:
            try:
                if keep_disk:
                    # A mount of our own outlasts the guest's, and tells of failed writes.
                    with opened_filesystem("ext4", self.device) as root:
                        self._kill()
                        sync_filesystem(root)
                        trim_filesystem(root)
            except OSError as error:  # a full host shows as any error of the device
                return OSError(errno.ENOSPC, f"the host cannot store it ({error})")
            finally:
                self._kill()
        return None

    def _kill(self) -> None:
        """The kernel kills the rest of a pid namespace before its PID 1 counts as ended."""
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.pidfd, signal.SIGKILL)
        with suppress(FileNotFoundError):
            self.cgroup.favour()  # dying takes CPU time too
            if not self.cgroup.is_thawed():
                self.cgroup.kill()
        wait_for_exit(self.pidfd, _EXIT_SECONDS)


def _free_deleted_files(disk: Path) -> None:
    """Without a journal, files that are deleted but open keep their blocks in a clone for good.

    A restore writes those files again, and needs the room.
    """
    command = ["e2fsck", "-fp", str(disk)]
    result = subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, check=False)
    if result.returncode not in (0, 1):  # nothing to correct, and all corrected
        raise OSError(f"e2fsck failed: {' '.join(result.stdout.decode(errors='replace').split())}")
