"""Slows work down while a registry refuses it for its rate limit.

A failed build reaches a client only as a message, so the limit is known by the error's words.
"""

import asyncio
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 2
_LONGEST_PAUSE_SECONDS = 300
_LONGEST_ASKED_SECONDS = 3600
_REFUSAL = re.compile(r"answered 429\b")
_ASKED_WAIT = re.compile(r"\(it asks to wait ([0-9]{1,9}) s\)")


def naming_wait(message: str, seconds: int) -> str:
    """The message of a refusal, with its `Retry-After` in the words that `RateLimiter` reads."""
    return f"{message} (it asks to wait {seconds} s)"


def is_rate_limit(message: str) -> bool:
    return bool(_REFUSAL.search(message))


class RateLimiter:
    """A refusal pauses all work. One piece then tries alone, and each success admits one more."""

    def __init__(self) -> None:
        self.refusal: str | None = None
        """The last refusal's message, until some work succeeds."""
        self._paused_until = 0.0
        self._pause_seconds = _FIRST_PAUSE_SECONDS
        self._allowed = math.inf
        self._running = 0
        self._has_ended = asyncio.Event()

    @property
    def is_paused(self) -> bool:
        return time.monotonic() < self._paused_until

    async def run(
        self, work: Callable[[], Awaitable[T]], patience_seconds: float, say: Callable[[str], None]
    ) -> T:
        """Repeat `work` after each refusal, until `patience_seconds` have passed."""
        deadline = time.monotonic() + patience_seconds
        while True:
            await self._wait_for_turn(deadline, say)
            self._running += 1
            try:
                result = await work()
            except Exception as error:
                if not is_rate_limit(str(error)):
                    raise
                self._slow_down(str(error))
                if self._paused_until > deadline:
                    raise
            else:
                self.refusal, self._pause_seconds = None, _FIRST_PAUSE_SECONDS
                self._allowed += 1
                return result
            finally:
                self._running -= 1
                self._has_ended.set()

    async def _wait_for_turn(self, deadline: float, say: Callable[[str], None]) -> None:
        while self.is_paused or self._running >= self._allowed:
            if self.is_paused:
                if self._paused_until > deadline:
                    return
                seconds = self._paused_until - time.monotonic()
                say(f"Waiting {math.ceil(seconds)} s for the registry's rate limit")
                await asyncio.sleep(seconds)
            else:
                self._has_ended.clear()
                await self._has_ended.wait()

    def _slow_down(self, refusal: str) -> None:
        asked = _ASKED_WAIT.search(refusal)
        seconds = min(int(asked[1]), _LONGEST_ASKED_SECONDS) if asked else 0
        if not self.is_paused:  # work that began together is refused together, which counts once
            seconds = max(seconds, self._pause_seconds)
            self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)
        self.refusal, self._allowed = refusal, 1
