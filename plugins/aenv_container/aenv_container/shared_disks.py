"""Read-only disks. Each has one device and one mounted file system, and so one page cache."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from aenv_core.host.loop import attach_loop, reopen_loop
from aenv_core.host.mounts import mount_detached
from aenv_core.host.shared import locked
from aenv_core.model.worker import Worker


@dataclass
class _Disk:
    device: Path | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    opening: threading.Lock = field(default_factory=threading.Lock)
    """A lock for each disk, since a disk that loads on demand may stall."""
    users: int = 0
    idle_since: float = 0

    def has_deleted_file(self) -> bool:
        """Asks sysfs and not the file system, which may stall."""
        with suppress(OSError):  # it is no loop device
            if self.device:
                name = Path("/sys/block", self.device.name, "loop/backing_file").read_bytes()
                return name.endswith(b" (deleted)\n")
        return False


class SharedDisks:
    """Counts the users of each disk, and closes idle disks. Thread-safe and blocking."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._disks: dict[tuple[Path, int, int], _Disk] = {}
        self._lock = threading.Lock()

    @contextmanager
    def device_of(self, file: Path, earlier_device: Path | None = None) -> Iterator[Path]:
        """`earlier_device` served the file before a restart, and may still do so."""
        # A damaged file is replaced under its name, and so is a mount whose server has crashed.
        status = file.stat()
        key = file, status.st_dev, status.st_ino
        with self._lock:
            disk = self._disks.setdefault(key, _Disk())
            disk.users += 1
        try:
            with disk.opening:
                if not disk.device:
                    disk.device, disk.cleanup = self._open(file, earlier_device)
            yield disk.device
        finally:
            with self._lock:
                disk.users -= 1
                disk.idle_since = time.monotonic()

    def close_idle(self, seconds: float) -> None:
        """A deleted file's disk closes at once, since its device keeps the space in use."""
        before = time.monotonic() - seconds
        with self._lock:
            idle = [(key, disk) for key, disk in self._disks.items() if not disk.users]
        deleted = {key for key, disk in idle if disk.has_deleted_file()}
        with self._lock:
            closing = [
                self._disks.pop(key)
                for key, disk in list(self._disks.items())
                if not disk.users and (key in deleted or disk.idle_since <= before)
            ]
        for disk in closing:
            disk.cleanup.close()

    def _open(self, file: Path, earlier_device: Path | None) -> tuple[Path, ExitStack]:
        with ExitStack() as cleanup:
            device = file if file.is_block_device() else self._loop(file, earlier_device, cleanup)
            # This mount keeps the file system's caches warm between sandboxes.
            cleanup.callback(os.close, mount_detached("ext4", device, ["ro"]))
            return device, cleanup.pop_all()

    def _loop(self, file: Path, earlier_device: Path | None, cleanup: ExitStack) -> Path:
        """All workers use one device, which a link in their folder names."""
        status, folder = file.stat(), self._worker.folder
        link = folder and folder / f"disk-{status.st_dev}-{status.st_ino}"
        with locked(self._worker, "disks"):
            loop = reopen_loop(earlier_device, file) if earlier_device else None
            if link and not loop and link.is_symlink():
                loop = reopen_loop(link.readlink(), file)
            loop = loop or attach_loop(file, read_only=True)
            if link:
                cleanup.callback(self._remove_unused, link, file)
            cleanup.callback(loop.close)
            if link:
                link.unlink(missing_ok=True)
                link.symlink_to(loop.path)
        return loop.path

    def _remove_unused(self, link: Path, file: Path) -> None:
        with locked(self._worker, "disks"), suppress(FileNotFoundError):
            if loop := reopen_loop(link.readlink(), file):
                loop.close()
            else:
                link.unlink()
