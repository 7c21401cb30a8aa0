"""A guest's memory limit while it is saved, while it is restored, and afterwards."""

import mmap
from contextlib import suppress

from aenv_container.criu.pack import PackIndex
from aenv_core.host.cgroups import Cgroup

HEADROOM = 256 << 20
"""CRIU runs code of its own in each process, and the guest pays for that code's memory."""
_SLACK = 8 << 20
_PER_PROCESS, _PER_THREAD = 2 << 20, 256 << 10
"""The bytes for a fork of CRIU, and for the stacks on which CRIU restores a thread."""
_PAGES_PER_TABLE = mmap.PAGESIZE // 8
_SMALLEST_RUN = 12
"""The bytes that describe one run of pages, at the least."""


def host_memory() -> tuple[int, int]:
    """The host's total and available bytes, each less what the host must keep."""
    with open("/proc/meminfo", "rb", buffering=0) as file:
        words = file.read(256).split()
    total, available = (words[words.index(name) + 1] for name in (b"MemTotal:", b"MemAvailable:"))
    return (int(total) << 10) - HEADROOM, (int(available) << 10) - HEADROOM


def _used(cgroup: Cgroup) -> int:
    return cgroup.anonymous_bytes() + cgroup.shared_bytes()


def room_left(cgroup: Cgroup, limit: int) -> int:
    return max(limit - _used(cgroup), 0)


def needed_to_restore(index: PackIndex, limit: int) -> int:
    """The most bytes that a restore can need.

    The images hold a page once for each process that has it, and so may the copy.
    The guest's sockets and other kernel objects did fit in `limit`.
    """
    processes, threads = len(index.sizes("mm-")), len(index.sizes("core-"))
    runs = sum(index.sizes("pagemap-")) // _SMALLEST_RUN
    # Each run may need tables of its own, and each process starts with those of its parent.
    inherited = processes * max(index.sizes("pages-"), default=0)
    tables = 2 * runs * mmap.PAGESIZE + (index.size + inherited) // _PAGES_PER_TABLE
    tasks = processes * _PER_PROCESS + threads * _PER_THREAD
    return index.size + tables + tasks + limit + HEADROOM


def restored_limit(cgroup: Cgroup, index: PackIndex, limit: int, with_copies: int) -> int:
    """`limit`, or more if pages that are no longer shared have used up the guest's free memory.

    `with_copies` is how many bytes the guest shares with other copies.
    """
    used = _used(cgroup) + with_copies
    if index.room is not None:
        room = min(index.room, limit)
    elif used >= limit:  # the guest used at least as much as its largest process
        room = max(limit - max(index.sizes("pages-")), 0)
    else:
        return limit
    return limit if limit - used + _SLACK >= room * 7 // 8 else used + room


def lower_limit(cgroup: Cgroup, limit: int) -> None:
    """Lower the memory limit to `limit`, or as far as is possible without killing a process."""
    needed = _used(cgroup)
    size = limit if needed < limit else needed + _SLACK
    while size < cgroup.memory_limit():
        with suppress(OSError):  # the kernel's own memory does not fit
            cgroup.limit_memory(size)
            return
        size += _SLACK
    cgroup.limit_memory(size)
