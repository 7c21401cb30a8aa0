"""What Python's `os` cannot do with files."""

import ctypes
import fcntl
from pathlib import Path

from aenv_core.host.syscalls import checked, libc

FICLONE = 0x40049409
_START_WRITING = 2


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Does not wait for the disk, and makes nothing durable."""
    span = ctypes.c_int64(offset), ctypes.c_int64(size)
    checked(libc().sync_file_range(fd, *span, _START_WRITING), "write back")


def clone(source: Path, destination: Path) -> None:
    """Make a new file by reflink. Blocks, and first flushes the source."""
    with open(source, "rb", buffering=0) as old, open(destination, "xb", buffering=0) as new:
        fcntl.ioctl(new, FICLONE, old.fileno())
