"""The most memory that a container has used, without its page cache. All calls block briefly.

The kernel's peak includes the cache, whose size at that moment nobody knows. So the peak is taken
for each span between two readings, less a cache that lies between those at the span's two ends.
"""

import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.files import read_kernel_file

_HUGE_PAGE = mmap.PAGESIZE**2 // 8


class MemorySample(NamedTuple):
    used: int
    """In bytes, without the cache."""
    cached: int
    faulted: int
    """An upper bound on the bytes that page faults have brought in so far."""
    shared: int = 0
    """The part of `used` that other copies have too, and that the kernel's peak lacks."""


def peak_between(
    earlier: MemorySample, later: MemorySample, kernel_peak: int, *, has_risen: bool
) -> int:
    """A span's peak. Processes cannot have grown by more than their page faults brought in."""
    kernel_peak += later.shared
    less_cache, more_cache = sorted((earlier.cached, later.cached))
    grown = earlier.used + later.faulted - earlier.faulted
    certain = kernel_peak - more_cache if has_risen else 0
    return max(later.used, certain, min(grown, kernel_peak - less_cache))


class PeakMeter:
    def __init__(self, cgroup: Cgroup, shared_bytes: Callable[[], int], *, is_new: bool) -> None:
        """A new container's start is left out, since CRIU's memory counted too."""
        self._cgroup = cgroup
        self._shared_bytes = shared_bytes
        self._fd = os.open(cgroup.memory_peak_file(), os.O_RDWR)
        self._floor = self._reset() if is_new else 0
        self.sample = self._take_sample()
        """The latest."""
        self._most = 0

    def close(self) -> None:
        os.close(self._fd)

    def read(self) -> int:
        peak, floor = self._kernel_peak(), self._floor
        self._floor = self._reset()
        earlier, self.sample = self.sample, self._take_sample()
        span = peak_between(earlier, self.sample, peak, has_risen=peak > floor)
        self._most = max(self._most, span)
        return self._most

    def _kernel_peak(self) -> int:
        return int(os.pread(self._fd, 32, 0))

    def _reset(self) -> int:
        with suppress(OSError):  # before Linux 6.12, cgroup v2 keeps one peak for good
            os.write(self._fd, b"0")
        return self._kernel_peak()

    def _take_sample(self) -> MemorySample:
        counts = self._cgroup.memory_counts()
        cached = counts["active_file"] + counts["inactive_file"]
        huge_faults = _host_huge_faults() if self._cgroup.v1 else counts.get("thp_fault_alloc", 0)
        faulted = counts["pgfault"] * mmap.PAGESIZE + huge_faults * _HUGE_PAGE
        own, shared = max(self._cgroup.memory_bytes() - cached, 0), self._shared_bytes()
        return MemorySample(own + shared, cached, faulted, shared)


def _host_huge_faults() -> int:
    """cgroup v1 does not count huge page faults for each group."""
    after = read_kernel_file("/proc/vmstat").partition(b"\nthp_fault_alloc ")[2]
    return int(after.partition(b"\n")[0] or 0)
