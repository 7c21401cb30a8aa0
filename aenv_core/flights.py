"""Runs identical concurrent work once."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Flights(Generic[T]):
    def __init__(self) -> None:
        self._outcomes: dict[Hashable, asyncio.Future[T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._outcomes

    async def join(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Latecomers share the first caller's result or error, and take over if it leaves."""
        while outcome := self._outcomes.get(key):
            await asyncio.wait([outcome])
            if not outcome.cancelled():
                return outcome.result()
        outcome = self._outcomes[key] = asyncio.ensure_future(work())
        try:
            return await outcome
        finally:
            del self._outcomes[key]
