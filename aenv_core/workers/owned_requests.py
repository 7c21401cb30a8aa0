"""Serves a request that another worker has forwarded. `forwarding` describes the other side."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from starlette.types import Message, Receive, Scope, Send

from aenv_core.peers.calls import passable
from aenv_core.peers.lines import Line, WorkerLostError
from aenv_core.restarts.calls import current_call
from aenv_core.restarts.ledger import NO_SOCKET, ConnectionLedger

# From the edge: MESSAGE, FLUSHED and LEFT. From the owner: all others, and MESSAGE.
MESSAGE, FLUSH, FLUSHED, LEFT, NOTES, END = range(6)
IS_FORWARDED = "aenv.is_forwarded"
"""A key of the request's scope."""

OwnedApp = Callable[[str, Scope, Receive, Send], Awaitable[None]]
"""An ASGI app that is first given the sandbox's id."""

_PIECES_AHEAD = 4
_DISCONNECT = {"type": "http.disconnect"}


class OwnedRequest:
    """An `Answer`, and the `TrackedCall` of the code that serves the request."""

    def __init__(
        self,
        app: OwnedApp,
        ledger: ConnectionLedger,
        note_lost_call: Callable[[set[str]], None],
        line: Line,
        sandbox_id: str,
        scope: Scope,
        *,
        is_tracked: bool,
    ) -> None:
        self.was_cut = False
        self._app = app
        self._ledger = ledger
        self._note_lost_call = None if is_tracked else note_lost_call
        self._line = line
        self._sandbox_id = sandbox_id
        self._scope = {**scope, IS_FORWARDED: True}
        self._inbox: asyncio.Queue[Message] = asyncio.Queue(_PIECES_AHEAD)
        self._notes: list[tuple[str, object]] = []
        self._flushed: asyncio.Future[bool] | None = None
        self._has_unflushed = False
        self._is_over = False
        """Nothing more may be written, since the line may be carrying the next call."""

    async def run(self) -> None:
        current_call.set(self)
        failure = None
        try:
            await self._app(self._sandbox_id, self._scope, self._receive, self._send)
        except Exception as error:
            failure = passable(error)
        if not self._is_over:
            self._write(END, failure)
            self._end()

    async def take(self, *message: Any) -> None:
        if self._is_over:
            return
        if message[0] == MESSAGE:
            await self._inbox.put(message[1])
        elif message[0] == LEFT:
            self._end()
        elif self._flushed and not self._flushed.done():
            self._flushed.set_result(message[1])

    def abandon(self, running: asyncio.Task[None]) -> None:
        if not self._is_over:
            self.was_cut = True
            if self._note_lost_call:
                self._note_lost_call({self._sandbox_id})
            self._end()

    def _end(self) -> None:
        self._is_over = True
        while not self._inbox.empty():  # so that a blocked `take` returns
            self._inbox.get_nowait()
        self._inbox.put_nowait(_DISCONNECT)
        if self._flushed and not self._flushed.done():
            self._flushed.set_result(False)

    def _write(self, kind: int, content: object = None) -> None:
        notes, self._notes = self._notes, []
        self._line.write(kind, notes, content)

    async def _receive(self) -> Message:
        return _DISCONNECT if self._is_over else await self._inbox.get()

    async def _send(self, message: Message) -> None:
        if self._is_over:
            return
        notes, self._notes, self._has_unflushed = self._notes, [], True
        if message["type"] == "http.response.body":
            message = {**message, "body": bytes(message.get("body", b""))}
            if not message.get("more_body"):
                self._end()
        with suppress(WorkerLostError):  # `abandon` follows
            await self._line.send(MESSAGE, notes, message)

    def note_sandbox(self, sandbox_id: str) -> None:
        self._notes.append(("note_sandbox", sandbox_id))

    @contextmanager
    def cut_by_restart(self) -> Iterator[None]:
        entry = self._ledger.open(NO_SOCKET)
        entry.begin_request(self._sandbox_id.encode(errors="replace"))
        try:
            yield
        finally:
            self._ledger.free(entry)

    def follow_command(self, pid: int) -> None:
        self._notes.append(("follow_command", pid))
        if not pid and not self._is_over:
            self._write(NOTES)

    def expect_piece(self, position: int) -> None:
        self._notes.append(("expect_piece", position))

    async def flush(self) -> bool:
        while not self._is_over and (self._has_unflushed or self._flushed):
            if not self._flushed:
                self._has_unflushed = False
                self._flushed = asyncio.get_running_loop().create_future()
                self._write(FLUSH)
            has_client = await asyncio.shield(self._flushed)
            self._flushed = None
            if not has_client:
                self._has_unflushed = True
                return False
        return not self._is_over
