"""Dumps a frozen guest, which stays as it was."""

import errno
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from aenv_container import processes
from aenv_container.criu import datagrams, obstacles, rehearsal, sqlite, worker
from aenv_container.criu.images import populate_full_mappings, shield_agent
from aenv_container.criu.pack import pack
from aenv_container.criu.protobuf import Fields
from aenv_container.criu.retouch import retouch
from aenv_container.criu.worker import Criu, CriuError
from aenv_container.criu.writeback import early_writeback
from aenv_container.launch import Launcher, host_mounts
from aenv_container.memory_limits import room_left
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.packets import PacketLock
from aenv_core.model.errors import AenvError

_GHOST_LIMIT = 1 << 30
_FULL_DISK = 1 << 20
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def dump(
    criu: Criu,
    launcher: Launcher,
    pid: int,
    cgroup: Cgroup,
    folder: Path,
    keep_disk: Callable[[], None],
    rehearse: Callable[[Mapping[str, Path]], None],
    limit: int,
) -> dict[str, str]:
    """Blocks, and returns the formats of the files in `folder`.

    `keep_disk` is called while the disk has the links that CRIU makes to renamed and deleted files.
    `rehearse` raises unless those files restore. `limit` is the guest's own, on memory.
    """
    obstacles.check(cgroup)
    room = room_left(cgroup, limit)
    options: Fields = [
        (worker.PID, pid),
        (worker.LEAVE_RUNNING, True),
        (worker.FREEZE_CGROUP, cgroup.freezer),
        (worker.GHOST_LIMIT, _GHOST_LIMIT),
        *((worker.EXTERNAL, f"mnt[{point}]:{point}") for point in host_mounts(cgroup)),
    ]
    with ExitStack() as stack:
        lock = None
        if processes.has_tcp(pid):
            with open(f"/proc/{pid}/ns/net", "rb", buffering=0) as network:
                lock = PacketLock(network.fileno(), worker.PACKET_MARK)
            stack.callback(lock.release)

        def on_step(name: str, _: int) -> None:
            if name == "post-dump":
                retouch(folder, cgroup, pid)
                keep_disk()
            elif name == "network-unlock" and lock:
                lock.release()

        seconds = worker.seconds_for(processes.unsaved_bytes(cgroup))
        seconds += len(cgroup.threads()) * worker.SECONDS_PER_THREAD
        try:
            with early_writeback(folder):
                worker.run(criu, launcher.to_dump(folder), worker.DUMP, options, on_step, seconds)
        except CriuError as error:
            raise _failure(error.log, folder) from error
    (folder / "stats-dump").unlink(missing_ok=True)
    datagrams.keep(pid, cgroup, folder)
    shield_agent(folder)
    with rehearsal.staged(folder, limit, has_tcp=bool(lock)) as files:
        if files:
            rehearse(files)
    sqlite.note_records(cgroup, folder)
    populate_full_mappings(folder)
    return pack(folder, has_tcp=bool(lock), room=room)


def _failure(log: str, folder: Path) -> OSError | AenvError:
    # CRIU reports a short write without its cause.
    if shutil.disk_usage(folder).free < _FULL_DISK or any(os.strerror(n) in log for n in _NO_ROOM):
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return obstacles.explain(log)
