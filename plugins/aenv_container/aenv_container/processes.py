"""A guest's processes, as the host sees them. All calls block."""

import mmap
import platform
import time
from contextlib import suppress
from pathlib import Path

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.syscalls import syscall

_KCMP = {"x86_64": 312, "aarch64": 272}
_SAME_MEMORY = 1
_VFORK_PAUSES = (0.001, 0.002, 0.003, 0.005, 0.01, 0.01, 0.02, 0.05)


def _read(pid: int | str, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def status(pid: int | str) -> dict[str, str]:
    lines = (line.partition(":\t") for line in _read(pid, "status").split("\n"))
    return {name: value for name, _, value in lines}


def namespace_pids(pid: int | str) -> list[int]:
    """A thread's id in each of its pid namespaces. The last is the id that the guest sees."""
    return list(map(int, status(pid)["NSpid"].split()))


def _parent(pid: int) -> int:
    return int(_read(pid, "stat").rpartition(")")[2].split()[1])


def is_in_vfork(pid: int, parent: int) -> bool:
    with suppress(OSError):
        return not syscall(_KCMP[platform.machine()], "kcmp", pid, parent, _SAME_MEMORY, 0, 0)
    return False


def _has_vfork(cgroup: Cgroup) -> bool:
    for pid in cgroup.processes():
        with suppress(OSError):
            if is_in_vfork(pid, _parent(pid)):
                return True
    return False


def freeze(cgroup: Cgroup) -> None:
    """Freeze, if possible at a moment when no process is in vfork, which CRIU cannot dump."""
    pauses = _VFORK_PAUSES if cgroup.is_thawed() else ()
    cgroup.freeze()
    for pause in pauses:
        if not _has_vfork(cgroup):
            return
        cgroup.thaw()
        time.sleep(pause)
        cgroup.freeze()


def freeze_restored(cgroup: Cgroup, savers: Cgroup) -> None:
    """Freeze a guest that CRIU is about to release. CRIU moves to `savers`, where it can go on."""
    savers.create(favoured=True)
    outside = len(namespace_pids("self"))
    for pid in cgroup.processes():
        if len(namespace_pids(pid)) == outside:
            Path(savers.freezer, "cgroup.procs").write_text(str(pid))
    cgroup.freeze()


def anonymous_bytes(cgroup: Cgroup) -> int:
    """Counts a page once for each process that has it."""
    pages = 0
    for pid in cgroup.processes():
        with suppress(OSError):  # the process has just ended
            _, resident, from_files, *_ = map(int, _read(pid, "statm").split())
            pages += resident - from_files
    return pages * mmap.PAGESIZE


def unsaved_bytes(cgroup: Cgroup) -> int:
    """The most that a dump writes."""
    return anonymous_bytes(cgroup) + cgroup.shared_bytes()
