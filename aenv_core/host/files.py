"""Copies of files that share their blocks."""

import fcntl
from pathlib import Path

FICLONE = 0x40049409


def clone(source: Path, destination: Path) -> None:
    """Make a new file by reflink. Blocks, and first flushes the source."""
    with open(source, "rb", buffering=0) as old, open(destination, "xb", buffering=0) as new:
        fcntl.ioctl(new, FICLONE, old.fileno())
