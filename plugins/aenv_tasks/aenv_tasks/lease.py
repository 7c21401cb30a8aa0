"""A sandbox that lives as long as a block of code, and no longer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

from e2b import AsyncSandbox, RateLimitException

from aenv_core.host.tasks import to_completion
from aenv_tasks.cancelling import cancellable
from aenv_tasks.errors import TaskError, describe
from aenv_tasks.task import Warn

LEASE_SECONDS = 300
"""How long a sandbox outlives a client that had no chance to kill it."""

_RENEW_SECONDS = 60
_RETRY_SECONDS = 1


@contextlib.asynccontextmanager
async def leased(
    create: Callable[[], Awaitable[AsyncSandbox]], wait_seconds: float, warn: Warn
) -> AsyncIterator[AsyncSandbox]:
    """Waits up to `wait_seconds` for room on a full server."""
    sandbox = await _create_when_there_is_room(create, wait_seconds, warn)
    renewing = asyncio.create_task(_renew(sandbox))
    try:
        yield sandbox
    finally:
        renewing.cancel()
        await _kill(sandbox, warn)


async def _create_when_there_is_room(
    create: Callable[[], Awaitable[AsyncSandbox]], wait_seconds: float, warn: Warn
) -> AsyncSandbox:
    now = asyncio.get_running_loop().time
    deadline = now() + wait_seconds
    while True:
        creating = asyncio.ensure_future(create())
        try:
            return await asyncio.shield(creating)
        except asyncio.CancelledError:
            # The request is out, and only its reply says what to kill.
            with contextlib.suppress(Exception):
                await _kill(await creating, warn)
            raise
        except RateLimitException as error:
            if now() >= deadline:
                raise TaskError(f"no room for a sandbox in {wait_seconds:g} s: {error}") from error
        await asyncio.sleep(_RETRY_SECONDS)


async def _renew(sandbox: AsyncSandbox) -> None:
    while True:
        await asyncio.sleep(_RENEW_SECONDS)
        # The lease outlasts several misses, and the episode itself notices a lost sandbox.
        with contextlib.suppress(Exception):
            await cancellable(sandbox.set_timeout(LEASE_SECONDS))


async def _kill(sandbox: AsyncSandbox, warn: Warn) -> None:
    async def attempt() -> None:
        try:
            await sandbox.kill(request_timeout=15)
        except Exception as error:
            warn(f"sandbox {sandbox.sandbox_id} is left to expire: {describe(error)}")

    await to_completion(attempt())
