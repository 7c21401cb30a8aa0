"""Writes a save's large files to disk while they are still growing, so a sync has little left."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from aenv_core.host.files import start_writeback

_STEP = 2 << 20
_PAUSE_SECONDS = 0.008


@contextmanager
def early_writeback(folders: Sequence[Path]) -> Iterator[None]:
    """Only for a save that will be synced: starts on the same volume wait for these writes."""
    done = threading.Event()
    if folders:
        threading.Thread(target=_follow, args=(folders, done), name="aenv-writeback").start()
    try:
        yield
    finally:
        done.set()


def _follow(folders: Sequence[Path], done: threading.Event) -> None:
    started: dict[str, int] = {}
    while not done.wait(_PAUSE_SECONDS):
        with suppress(OSError):  # a file has just gone
            for entry in [entry for folder in folders for entry in list(os.scandir(folder))]:
                whole, begun = entry.stat().st_size // _STEP * _STEP, started.get(entry.path, 0)
                if whole > begun:
                    with open(entry, "rb", buffering=0) as file:
                        start_writeback(file.fileno(), begun, whole - begun)
                    started[entry.path] = whole
