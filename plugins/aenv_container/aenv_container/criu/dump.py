"""Dumps a frozen guest, and leaves it frozen and unchanged."""

import errno
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from aenv_container import processes
from aenv_container.criu import datagrams, images, obstacles, restore_check, sqlite, worker
from aenv_container.criu.areas import EARLIER_TABLE, new_file_name
from aenv_container.criu.pack import PACK, pack, read_index
from aenv_container.criu.protobuf import Fields
from aenv_container.criu.tracking import WriteTracking
from aenv_container.criu.worker import Criu, CriuError
from aenv_container.guest_network import has_tcp, network_of
from aenv_container.launch import Launcher, host_mounts
from aenv_container.members import volume_mounts
from aenv_container.memory_limits import room_left
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.packets import PacketLock
from aenv_core.model.errors import AenvError

_GHOST_LIMIT = 1 << 30
_FULL_DISK = 1 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class DumpTarget(NamedTuple):
    folder: Path
    keep_disk: Callable[[], None]
    """Called while the disk has the links that CRIU makes to renamed and deleted files."""
    check_restore: Callable[[Mapping[str, Path]], None]
    """Raises unless the given files restore."""
    tracking: WriteTracking
    earlier: Mapping[str, Path]
    """The files of the guest's last save, or of the save that it was restored from."""
    shared_bytes: int


def dump(
    criu: Criu, launcher: Launcher, pid: int, cgroup: Cgroup, target: DumpTarget, limit: int
) -> dict[str, str]:
    """Blocks, and returns the dumped files' formats. `limit` is the guest's memory limit."""
    folder, keep_disk, check_restore, tracking, earlier, shared_bytes = target
    obstacles.check(cgroup)
    room, mounts = room_left(cgroup, limit - shared_bytes), volume_mounts(pid)
    volumes = list(mounts.values())
    options: Fields = [
        (worker.PID, pid),
        (worker.LEAVE_RUNNING, True),
        (worker.FREEZE_CGROUP, cgroup.freezer),
        (worker.GHOST_LIMIT, _GHOST_LIMIT),
        *((worker.EXTERNAL, f"mnt[{point}]:{point}") for point in host_mounts(cgroup)),
        *((worker.EXTERNAL, f"mnt[{point}]:volume{number}") for number, point in enumerate(mounts)),
    ]
    with ExitStack() as stack:
        lock = None
        if has_tcp(pid):
            with network_of(pid) as network:
                lock = PacketLock(network, worker.PACKET_MARK)
            stack.callback(lock.release)

        def on_step(name: str, _: int) -> None:
            if name == "post-dump":
                images.rewind_clocks(folder, cgroup, pid)
                images.drop_sysinfo_filter(folder)
                keep_disk()
            elif name == "network-unlock" and lock:
                lock.release()

        seconds = worker.seconds_for(processes.unsaved_bytes(cgroup))
        seconds += len(cgroup.threads()) * worker.SECONDS_PER_THREAD
        earlier, pages = tracking.begin_dump(earlier, folder), new_file_name()
        command = [*launcher.to_dump(folder), f"criu_variable=AENV_PAGES={pages}"]
        given = {"trackers": tracking.descriptor()}
        try:
            worker.run(criu, command, given, worker.DUMP, options, on_step, seconds)
        except CriuError as error:
            raise _failure(str(error), folder) from error
    for name in ("stats-dump", EARLIER_TABLE):
        (folder / name).unlink(missing_ok=True)
    datagrams.save(pid, cgroup, folder)
    images.protect_agent(folder)
    restore_check.check_if_needed(
        folder, limit, check_restore, has_tcp=bool(lock), volumes=volumes, earlier=earlier
    )
    sqlite.note_records(cgroup, folder, earlier)
    formats = pack(folder, has_tcp=bool(lock), room=room, volumes=volumes, earlier=earlier)
    tracking.since = read_index({PACK: folder / PACK}).id
    return formats


def _failure(log: str, folder: Path) -> OSError | AenvError:
    # CRIU reports a short write without its cause.
    if shutil.disk_usage(folder).free < _FULL_DISK or any(os.strerror(n) in log for n in _NO_ROOM):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return obstacles.explain(log)
