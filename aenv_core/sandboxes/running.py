"""A sandbox that a caller owns."""

import asyncio
import logging
import socket
from collections.abc import Callable

from aenv_core.model.errors import SandboxNotFoundError
from aenv_core.model.sandbox import Sandbox, SandboxState
from aenv_core.sandboxes.instance import Instance

logger = logging.getLogger(__name__)


class Running:
    def __init__(self, record: Sandbox, instance: Instance) -> None:
        self.record = record
        self.instance = instance
        self.processes = instance.guest.processes
        self.files = instance.guest.files
        self.processes.env.update(record.env)
        self.expiry: asyncio.TimerHandle | None = None
        self.changing = asyncio.Lock()
        """Held through each operation that changes the record."""
        self._callbacks: dict[object, Callable[[], None]] = {}

    @property
    def has_ended(self) -> bool:
        return self.record.state == SandboxState.ENDED

    async def dial(self, port: int) -> socket.socket:
        connection = await self.instance.dial(port)
        if self.has_ended:  # its address may be another sandbox's by now
            connection.close()
            raise SandboxNotFoundError(self.record.id)
        return connection

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        if self.has_ended:
            return asyncio.get_running_loop().call_soon(callback).cancel
        key = object()
        self._callbacks[key] = callback

        def cancel() -> None:
            self._callbacks.pop(key, None)

        return cancel

    def announce_end(self) -> None:
        while self._callbacks:
            try:
                self._callbacks.popitem()[1]()
            except Exception:
                logger.exception("a callback failed at the end of sandbox %s", self.record.id)
