"""Ways to run storage work that leave nothing going on behind a failure or a cancellation."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from typing import TypeVar, cast

from aenv_core.host.files import error_kind
from aenv_core.host.tasks import to_completion

T = TypeVar("T")

Steps = Generator[None, None, T]
"""Blocking work that yields about once a millisecond, and returns its result."""


async def in_steps(steps: Steps[T]) -> T:
    """Run it in a thread. Between steps it lets the event loop in, and can be cancelled."""
    is_abandoned = threading.Event()

    def run() -> T | None:
        with closing(steps):
            try:
                while not is_abandoned.is_set():
                    next(steps)
                    time.sleep(0)  # or the loop would wait 5 ms for the GIL after each system call
            except StopIteration as end:
                return cast(T, end.value)
        return None

    try:
        return cast(T, await asyncio.to_thread(run))
    finally:
        is_abandoned.set()


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Run them at once. A failure or a cancellation is raised only after all have ended."""
    outcomes = await to_completion(asyncio.gather(*jobs, return_exceptions=True))
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return cast(list[T], outcomes)


@contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turns an OSError into an AenvError."""
    try:
        yield
    except OSError as error:
        raise error_kind(error)(f"{what}: {error.strerror or error}") from error
