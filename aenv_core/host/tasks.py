"""Ownership of background work on the event loop."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from aenv_core.model.errors import AenvError

T = TypeVar("T")

_POLL_SECONDS = 0.01

logger = logging.getLogger(__name__)


class Tasks:
    """Keeps tasks alive, logs their failures, and ends them on closing."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self.keep(work)
        task.add_done_callback(_log_failure)
        return task

    async def finish(self, work: Coroutine[Any, Any, T]) -> T:
        """Await work that goes on to its end even if the caller is cancelled."""
        task = self.keep(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_log_unexpected)
            raise

    def keep(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Like `spawn`, for work whose failure the caller handles."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def aclose(self, grace_seconds: float = 0) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + grace_seconds
        while self._running and loop.time() < deadline:
            await asyncio.wait(self._running, timeout=deadline - loop.time())
        while self._running:
            for task in self._running:
                task.cancel()
            await asyncio.wait(self._running)


async def to_completion(work: Awaitable[T]) -> T:
    """Await `work`, and hold the caller's cancellation back until `work` has ended."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # Superseded by the cancellation.
        raise


async def keep_repeating(
    work: Callable[[], Awaitable[Any]], seconds: float, failure: str, level: int = logging.WARNING
) -> None:
    """Sleep and await `work`, without end. An error is logged behind the words `failure`."""
    while True:
        await asyncio.sleep(seconds)
        try:
            await work()
        except (AenvError, OSError) as error:
            logger.log(level, "%s: %s", failure, error)
        except Exception:
            logger.exception(failure)


async def wait_at_most(event: asyncio.Event, seconds: float | None) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def poll_until(condition: Callable[[], bool], seconds: float | None = None) -> None:
    """For a change that has no event, such as another process's. Gives up in silence."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():  # noqa: ASYNC110 - there is no event to wait for
                await asyncio.sleep(_POLL_SECONDS)


async def cancel_and_wait(*tasks: asyncio.Future[Any]) -> list[object]:
    """Returns each task's result or error, once all have ended."""
    for task in tasks:
        task.cancel()
    return list(await asyncio.gather(*tasks, return_exceptions=True))


async def gather_or_cancel(works: Iterable[Awaitable[T]]) -> list[T]:
    """The first error cancels the other work, and is raised as it is."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_and_wait(*tasks)


async def race(*work: Coroutine[Any, Any, object]) -> None:
    """Run until one ends, cancel the rest, and raise the error of the first that has one."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        results = await cancel_and_wait(*tasks)
    for result in results:
        if isinstance(result, Exception):
            raise result


def _log_unexpected(task: asyncio.Task[Any]) -> None:
    """An AenvError is not logged: it was an answer for the caller, who has left."""
    if not task.cancelled() and not isinstance(task.exception(), AenvError):
        _log_failure(task)


def _log_failure(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()):
        logger.error("background work failed: %s", error, exc_info=error)
