"""Does a request once per `Idempotency-Key`, and gives its repeats the first reply."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from aenv_core.model.errors import ConflictError

T = TypeVar("T")

_KEPT_KEYS = 10_000


@dataclass
class _Attempt(Generic[T]):
    digest: bytes
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    reply: T | None = None


class Replies(Generic[T]):
    """Remembers the latest keys. A failure is not remembered, so its repeat tries again."""

    def __init__(self, still_holds: Callable[[str, T], Awaitable[bool]] | None = None) -> None:
        self._still_holds = still_holds
        self._attempts: OrderedDict[tuple[str, str], _Attempt[T]] = OrderedDict()

    async def once(
        self, owner: str, key: str, request: bytes, work: Callable[[], Awaitable[T]]
    ) -> T:
        digest = hashlib.sha256(request).digest()
        while earlier := self._attempts.get((owner, key)):
            await earlier.settled.wait()
            reply = earlier.reply
            if reply is not None and (
                not self._still_holds or await self._still_holds(owner, reply)
            ):
                if earlier.digest != digest:
                    raise ConflictError("this Idempotency-Key was used for a different request")
                return reply
            if self._attempts.get((owner, key)) is earlier:
                del self._attempts[owner, key]

        attempt = self._attempts[owner, key] = _Attempt[T](digest)
        if len(self._attempts) > _KEPT_KEYS:
            self._attempts.popitem(last=False)
        try:
            attempt.reply = await work()
            return attempt.reply
        finally:
            attempt.settled.set()
