"""Writes large images to disk while CRIU is still making them, so a later sync has little left."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_core.host.files import start_writeback

_STEP = 2 << 20
_PAUSE_SECONDS = 0.004


@contextmanager
def early_writeback(folder: Path) -> Iterator[None]:
    done = threading.Event()
    follower = threading.Thread(target=_follow, args=(folder, done), name="aenv-writeback")
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()


def _follow(folder: Path, done: threading.Event) -> None:
    """CRIU writes pages-1.img, then pages-2.img, and so on."""
    number, started = 1, 0
    while not done.wait(_PAUSE_SECONDS):
        while (folder / f"pages-{number + 1}.img").exists():
            number, started = number + 1, 0
        with suppress(OSError), open(folder / f"pages-{number}.img", "rb", buffering=0) as file:
            whole = os.fstat(file.fileno()).st_size // _STEP * _STEP
            if whole > started:
                start_writeback(file.fileno(), started, whole - started)
                started = whole
