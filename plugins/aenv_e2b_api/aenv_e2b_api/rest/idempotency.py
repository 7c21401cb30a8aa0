"""Does a request once per `Idempotency-Key`, and gives its repeats the first reply."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from aenv_core.model.errors import ConflictError, InvalidRequestError

T = TypeVar("T")

_KEPT_KEYS = 30_000
_MAX_KEY_LENGTH = 1024


@dataclass
class _Attempt:
    digest: bytes
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    reply: Any = None


class Replies:
    """Remembers the latest keys. A failure is not remembered, so its repeat tries again."""

    def __init__(self) -> None:
        self._attempts: OrderedDict[tuple[str, ...], _Attempt] = OrderedDict()

    async def once(
        self,
        key: tuple[str, ...],
        request: bytes,
        work: Callable[[], Awaitable[T]],
        still_holds: Callable[[T], Awaitable[bool]] | None = None,
    ) -> T:
        """`key` is the owner, the kind of work and the header."""
        if len(key[-1]) > _MAX_KEY_LENGTH:
            raise InvalidRequestError(f"the Idempotency-Key exceeds {_MAX_KEY_LENGTH} characters")
        digest = hashlib.sha256(request).digest()
        while earlier := self._attempts.get(key):
            await earlier.settled.wait()
            reply: T | None = earlier.reply
            if reply is not None and (not still_holds or await still_holds(reply)):
                if earlier.digest != digest:
                    raise ConflictError("this Idempotency-Key was used for a different request")
                return reply
            if self._attempts.get(key) is earlier:
                del self._attempts[key]

        attempt = self._attempts[key] = _Attempt(digest)
        if len(self._attempts) > _KEPT_KEYS:
            self._attempts.popitem(last=False)
        try:
            attempt.reply = result = await work()
            return result
        finally:
            attempt.settled.set()
