"""A shell in a sandbox, with its output as lines of JSON."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from typing import Self

from starlette.types import Receive, Send

from aenv_console.replies import HEADERS, encode
from aenv_core.interfaces.guest import Processes, ProcessReader
from aenv_core.model.errors import AenvError, CapacityError
from aenv_core.model.guest import Command, Exit, TerminalSize

_SIGHUP = 1
_BEAT_SECONDS = 10
# A flood would keep the server busy, and fill buffers that must be shown before a Ctrl-C is.
_BYTES_A_SECOND = 512 << 10
_WRITE_SECONDS = 30
_HANG_UP_SECONDS = 3
_AGAIN_SECONDS = 0.5
_HEADERS = HEADERS | {"content-type": "application/x-ndjson", "x-accel-buffering": "no"}


async def _drop(event: object) -> None:
    pass


class Shell:
    def __init__(self, processes: Processes, reader: ProcessReader) -> None:
        self._processes = processes
        self._reader = reader
        self._has_exited = False
        self.pid = reader.pid

    @classmethod
    async def start(cls, processes: Processes, size: TerminalSize) -> Self:
        env = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}
        command = Command(["/bin/bash", "-l"], env, terminal=size)
        return cls(processes, await processes.start(command))

    async def write(self, data: bytes) -> None:
        try:
            async with asyncio.timeout(_WRITE_SECONDS):
                await self._processes.write(self.pid, data)
        except TimeoutError:
            raise CapacityError("the terminal does not read its input") from None

    async def resize(self, size: TerminalSize) -> None:
        await self._processes.resize(self.pid, size)

    async def hang_up(self) -> None:
        """More than once, since a shell that is just starting can miss the signal."""
        with closing(self._reader), suppress(AenvError, TimeoutError):
            async with asyncio.timeout(_HANG_UP_SECONDS):
                while not self._has_exited:
                    await self._processes.signal(self.pid, _SIGHUP)
                    self._has_exited = bool(await self._pass_output(_drop, _AGAIN_SECONDS))

    async def stream(
        self, receive: Receive, send: Send, check_key: Callable[[], Awaitable[object]]
    ) -> None:
        """Returns when the shell or the sandbox ends, the key is revoked, or the client leaves."""
        async with asyncio.TaskGroup() as group:
            sending = group.create_task(self._send(send, check_key))
            while (await receive())["type"] != "http.disconnect":  # also once the reply is whole
                pass
            sending.cancel()

    async def _send(self, send: Send, check_key: Callable[[], Awaitable[object]]) -> None:
        async def tell(event: object, *, more: bool = True) -> None:
            line = encode(event) + b"\n"
            await send({"type": "http.response.body", "body": line, "more_body": more})

        headers = [(name.encode(), value.encode()) for name, value in _HEADERS.items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await tell({"pid": self.pid})
        try:
            while not (end := await self._pass_output(tell, _BEAT_SECONDS)):
                await check_key()
                await tell({})  # so that no proxy takes the stream for dead
        except AenvError as error:
            return await tell({"error": str(error)}, more=False)
        self._has_exited = True
        return await tell({"exit": end}, more=False)

    async def _pass_output(
        self, tell: Callable[[object], Awaitable[None]], seconds: float
    ) -> Exit | None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                async with asyncio.timeout(left):
                    event = await self._reader.read()
            except TimeoutError:
                break
            if isinstance(event, Exit):
                return event
            await tell({"output": base64.b64encode(event.data).decode()})
            await asyncio.sleep(len(event.data) / _BYTES_A_SECOND)
        return None
