"""Creates one sandbox per `Idempotency-Key`, for as long as that sandbox and this server live."""

import asyncio
from dataclasses import dataclass, field

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import ConflictError
from aenv_core.model.sandbox import Sandbox, SandboxRequest


@dataclass
class _Attempt:
    request: SandboxRequest
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    sandbox_id: str | None = None


class KeyedCreates:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._attempts: dict[tuple[str, str], _Attempt] = {}

    async def create(self, owner: str, key: str, request: SandboxRequest) -> Sandbox:
        while earlier := self._attempts.get((owner, key)):
            if earlier.request != request:
                raise ConflictError("this Idempotency-Key was used for a different request")
            await earlier.settled.wait()
            if earlier.sandbox_id:
                return await self._sandboxes.get(owner, earlier.sandbox_id)

        def forget() -> None:
            del self._attempts[owner, key]

        attempt = self._attempts[owner, key] = _Attempt(request)
        try:
            sandbox = await self._sandboxes.create(owner, request)
            (await self._sandboxes.enter(sandbox.id)).on_end(forget)
            attempt.sandbox_id = sandbox.id
            return sandbox
        except BaseException:
            forget()
            raise
        finally:
            attempt.settled.set()
