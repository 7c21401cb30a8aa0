"""What Python's `os` cannot do with files, or does slowly."""

import ctypes
import errno
import fcntl
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from aenv_core.durable import sync
from aenv_core.host.syscalls import checked, libc
from aenv_core.model.errors import AenvError, DiskFullError

FICLONE = 0x40049409
_START_WRITING = 2
_PUNCH_HOLE = 1 | 2


def error_kind(error: OSError) -> type[AenvError]:
    return DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else AenvError


def start_writeback(fd: int, offset: int, size: int) -> None:
    """Start writing a range out. Does not wait for the disk, and makes nothing durable."""
    span = ctypes.c_int64(offset), ctypes.c_int64(size)
    checked(libc().sync_file_range(fd, *span, _START_WRITING), "write back")


def clone(source: Path, destination: Path) -> None:
    """Make a new file by reflink. Blocks, and first flushes the source."""
    with open(source, "rb", buffering=0) as old, open(destination, "xb", buffering=0) as new:
        fcntl.ioctl(new, FICLONE, old.fileno())


def punch_hole(fd: int, offset: int, size: int) -> None:
    span = ctypes.c_int64(offset), ctypes.c_int64(size)
    checked(libc().fallocate(fd, _PUNCH_HOLE, *span), "punch a hole")


def data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def fill_once(folder: Path, fill: Callable[[Path], None]) -> None:
    """Make and fill a folder unless it exists. The folder appears only when `fill` has ended."""
    if folder.exists():
        return
    folder.parent.mkdir(0o755, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as scratch:
        (draft := Path(scratch, "whole")).mkdir()
        fill(draft)
        for path in filter(Path.is_file, draft.iterdir()):
            sync(path)
        try:
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # or another process was quicker
                raise


def read_kernel_file(path: str) -> bytes:
    """For /proc and /sys. `open` would take twice the calls, and each lets another thread in."""
    file, content = os.open(path, os.O_RDONLY), b""
    try:
        while more := os.read(file, 1 << 16):
            content += more
    finally:
        os.close(file)
    return content


def write_kernel_file(path: str, value: object) -> None:
    file = os.open(path, os.O_WRONLY)
    try:
        os.write(file, str(value).encode())
    finally:
        os.close(file)
