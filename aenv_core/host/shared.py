"""Counts and locks that a node's workers share. For a lone worker, they are plain memory."""

import asyncio
import fcntl
import mmap
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aenv_core.host.descriptors import closing_fd
from aenv_core.model.worker import Worker

_WORD = 8
_POLL_SECONDS = 0.01


def _open(worker: Worker, name: str) -> int:
    return os.open(f"{worker.folder}/{name}", os.O_RDWR | os.O_CREAT, 0o600)


@contextmanager
def locked(worker: Worker, name: str) -> Iterator[None]:
    """Blocks until no other worker or thread has this lock. A lone worker takes none."""
    if not worker.folder:
        yield
        return
    with closing_fd(_open(worker, f"{name}.lock")) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # a child that is just starting has the file too


@asynccontextmanager
async def locked_for_long(worker: Worker, name: str) -> AsyncIterator[None]:
    """`locked`, for a block that awaits."""
    if not worker.folder:
        yield
        return
    with closing_fd(_open(worker, f"{name}.lock")) as file:
        while not _try_lock(file):  # noqa: ASYNC110 - another process has it
            await asyncio.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class SharedCounts:
    """A table of integers, with a row for each worker. A lost worker's row stays as it was."""

    def __init__(self, worker: Worker, name: str, columns: int) -> None:
        size = worker.count * columns * _WORD
        if worker.folder:
            with closing_fd(_open(worker, name)) as file:
                os.ftruncate(file, size)
                self._cells = memoryview(mmap.mmap(file, size)).cast("q")
        else:
            self._cells = memoryview(bytearray(size)).cast("q")
        self._columns = columns
        self.own = self.row(worker.number)

    def row(self, number: int) -> memoryview:
        return self._cells[number * self._columns : (number + 1) * self._columns]

    def column(self, column: int) -> list[int]:
        """By worker."""
        return self._cells[column :: self._columns].tolist()

    def total(self, column: int) -> int:
        return sum(self.column(column))

    def others(self, column: int) -> int:
        return self.total(column) - self.own[column]


class ChangeCount:
    """Tells all workers at once that what they have cached of something is out of date."""

    def __init__(self, worker: Worker, name: str) -> None:
        self._counts = SharedCounts(worker, f"{name}.changes", 1)

    def add(self) -> None:
        self._counts.own[0] += 1

    def read(self) -> int:
        return self._counts.total(0)
