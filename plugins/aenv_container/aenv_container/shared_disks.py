"""Read-only disks. Each has one device and one mounted file system, and so one page cache."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_core.host.loop import LoopDevice, attach_loop, reopen_loop
from aenv_core.host.mounts import mount_detached


@dataclass
class _Disk:
    device: Path
    loop: LoopDevice | None
    mount: int
    """Keeps the file system's caches warm between sandboxes."""
    users: int = 0
    idle_since: float = 0


class SharedDisks:
    """Thread-safe and blocking."""

    def __init__(self) -> None:
        self._disks: dict[tuple[Path, int], _Disk] = {}
        self._lock = threading.Lock()

    @contextmanager
    def device_of(self, file: Path, earlier_device: Path | None = None) -> Iterator[Path]:
        """`earlier_device` served the file before a restart, and may still do so."""
        key = file, file.stat().st_ino  # a damaged file is replaced under its name
        with self._lock:
            if key not in self._disks:
                self._disks[key] = _open(file, earlier_device)
            disk = self._disks[key]
            disk.users += 1
        try:
            yield disk.device
        finally:
            with self._lock:
                disk.users -= 1
                disk.idle_since = time.monotonic()

    def close_idle(self, seconds: float) -> None:
        before = time.monotonic() - seconds
        with self._lock:
            idle = [key for key, d in self._disks.items() if not d.users and d.idle_since <= before]
            closing = [self._disks.pop(key) for key in idle]
        for disk in closing:
            os.close(disk.mount)
            if disk.loop:
                disk.loop.close()


def _open(file: Path, earlier_device: Path | None) -> _Disk:
    loop = None
    if not file.is_block_device():
        loop = reopen_loop(earlier_device, file) if earlier_device else None
        loop = loop or attach_loop(file, read_only=True)
    device = loop.path if loop else file
    try:
        return _Disk(device, loop, mount_detached("ext4", device, ["ro"]))
    except BaseException:
        if loop:
            loop.close()
        raise
