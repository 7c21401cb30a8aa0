"""Keeps the garbage collector from slowing a process's start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Modules last as long as the process. Collecting among them would add a third to a start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
