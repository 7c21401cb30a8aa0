"""The whole host's memory and processor time."""

import os
import shutil
import sys
import time
from pathlib import Path

from tests.support.server import Server
from tests.support.workers import worker_pids

NO_ROOM = "stopped: the host is low on memory or disk"

_MIN_FREE_MIB = 2048
_QUIET_CORES = 0.25
_QUIET_SECONDS = 0.2
_STEADY_MIB = 4
_STEADY_SECONDS = 3


def say(progress: str) -> None:
    """Print progress to stderr, since stdout holds the table."""
    print(f"[{time.strftime('%X')}] {progress}", file=sys.stderr, flush=True)


def available_mib() -> float:
    words = Path("/proc/meminfo").read_text().split()
    return int(words[words.index("MemAvailable:") + 1]) / 1024


def has_room(folder: Path) -> bool:
    """Whether enough memory is free, and enough of the disk that holds `folder`."""
    return min(available_mib(), shutil.disk_usage(folder).free >> 20) >= _MIN_FREE_MIB


def resident_mib(server: Server, field: str) -> float:
    """Of all the server's workers."""
    pids = worker_pids(server).values()
    statuses = (Path(f"/proc/{pid}/status").read_text().split() for pid in pids)
    return sum(int(words[words.index(f"{field}:") + 1]) for words in statuses) / 1024


def reset_peak(server: Server) -> None:
    for pid in worker_pids(server).values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")


def settled_available_mib(limit_seconds: float) -> float:
    """The available memory once it is steady. The kernel is slow to count freed pages."""
    deadline, now = time.monotonic() + limit_seconds, available_mib()
    while time.monotonic() < deadline:
        time.sleep(_STEADY_SECONDS)
        before, now = now, available_mib()
        if abs(now - before) < _STEADY_MIB:
            return now
    say("the host's available memory has not settled")
    return now


def busy_cores(seconds: float, *, with_disk_waits: bool = False) -> float:
    """The cores in use, found from idle time. The kernel only samples its counts of busy time."""

    def idle_seconds() -> float:
        idle, disk_waits = map(int, Path("/proc/stat").read_text().split()[4:6])
        return (idle if with_disk_waits else idle + disk_waits) / os.sysconf("SC_CLK_TCK")

    began, idle = time.monotonic(), idle_seconds()
    time.sleep(seconds)
    return (os.cpu_count() or 1) - (idle_seconds() - idle) / (time.monotonic() - began)


def wait_for_quiet(limit_seconds: float) -> bool:
    deadline = time.monotonic() + limit_seconds
    while time.monotonic() < deadline:
        os.sync()
        if busy_cores(_QUIET_SECONDS, with_disk_waits=True) < _QUIET_CORES:
            return True
    return False
