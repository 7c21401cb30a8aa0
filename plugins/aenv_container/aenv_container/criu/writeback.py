"""Writes a file to disk while CRIU is still making it, so a later sync has little left."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_core.host.files import start_writeback

_STEP = 2 << 20
_PAUSE_SECONDS = 0.004


@contextmanager
def early_writeback(file: Path) -> Iterator[None]:
    done = threading.Event()
    follower = threading.Thread(target=_follow, args=(file, done), name="aenv-writeback")
    follower.start()
    try:
        yield
    finally:
        done.set()
        follower.join()


def _follow(path: Path, done: threading.Event) -> None:
    started = 0
    while not done.wait(_PAUSE_SECONDS):
        with suppress(OSError), open(path, "rb", buffering=0) as file:
            whole = os.fstat(file.fileno()).st_size // _STEP * _STEP
            if whole > started:
                start_writeback(file.fileno(), started, whole - started)
                started = whole
