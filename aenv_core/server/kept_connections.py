"""HTTP connections that survive a restart. `aenv_core.restarts` defines keeper and ledger."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from aenv_core.restarts.calls import TrackedCall, current_call
from aenv_core.restarts.handover import Handover, ids_in, inode_of
from aenv_core.restarts.ledger import MAX_HEAD_BYTES, NO_SOCKET, LedgerEntry
from aenv_core.server.proxy.protocol import HttpProtocol

_CRLF = 2


class KeptProtocol(HttpProtocol):
    """Gives the keeper a copy of its connection, and notes each request and reply in the ledger."""

    def __init__(
        self, handover: Handover, on_call_lost: Callable[[set[str]], None], **arguments: Any
    ) -> None:
        super().__init__(**arguments)
        self._keeper, self.ledger = handover.keeper, handover.ledger
        self._on_call_lost = on_call_lost
        """Gets the sandboxes of a call that waited through a restart, and whose client gave up."""
        self.entry: LedgerEntry | None = None
        self.read_before = self.written = 0
        """Bytes since the connection's start, which may have been under an earlier server."""
        self.has_waited = False
        """The present request came while no server ran."""
        self.is_idle = True
        self._has_whole_request = False
        self._is_pipelined = False
        self._reply: _TrackedReply | None = None
        """The latest request's. Its client can have it all before uvicorn counts it as complete."""
        self._is_stopping = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        descriptor = transport.get_extra_info("socket").fileno()
        self.entry = self.ledger.open(inode_of(descriptor), self.read_before)
        self._keeper.hold(self.entry.inode, descriptor)
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.has_waited and self.entry and not self.ledger.is_sealed:
            self._on_call_lost(ids_in(self.entry.text))
        self._forget()
        super().connection_lost(exc)

    def _forget(self) -> None:
        entry, self.entry, self.has_waited = self.entry, None, False
        if entry and not self.ledger.is_sealed:
            inode = entry.inode
            self.ledger.free(entry)
            self._keeper.release(inode)

    def data_received(self, data: bytes) -> None:
        if entry := self.entry:
            if self.is_idle:
                self.is_idle = False
                entry.begin_request(data)
            elif self._is_in_head:
                entry.add_text(data[: max(MAX_HEAD_BYTES - len(entry.text), 0)])
            entry.add_read(len(data))
        super().data_received(data)

    def on_message_begin(self) -> None:
        # The ledger has one request for each connection, so pipelining counts as busy for good.
        self._is_pipelined |= bool(self._reply and not self._reply.is_complete)
        self._has_whole_request = False
        if self.entry and self.is_idle:  # it came in one read with the end of an answered body
            self.is_idle = False
            self.entry.begin_request(b"")
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        earlier, reply = self.cycle, _TrackedReply(self)
        self.app = partial(_serve_as, reply, self.config.loaded_app)
        super().on_headers_complete()
        if self.cycle is not earlier:
            self._reply = reply
            reply.attach(self.cycle)

    def on_message_complete(self) -> None:
        self._has_whole_request = True
        if self._reply and self._reply.is_complete and not self._is_upgrade:
            self._end_request()  # the reply came before the end of the request's body
        super().on_message_complete()

    def end_reply(self) -> None:
        """Call this just before the reply's last bytes go out. `written` must include them."""
        self.has_waited = False
        self._end_request()

    def _end_request(self) -> None:
        if self.entry and not self._is_pipelined:
            self.is_idle = self._has_whole_request
            is_reusable = self.is_idle and self.cycle.keep_alive
            self.entry.end_reply_at(self.written, is_reusable=is_reusable)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._is_stopping:
            self.shutdown()

    def shutdown(self) -> None:
        """At a stop, keep the connection open, and leave its next request to the next server."""
        self._is_stopping = True
        if self.is_idle and not self.transport.is_closing():
            self.flow.pause_reading()

    def handle_websocket_upgrade(self) -> None:
        self._forget()  # a relay will carry the connection
        super().handle_websocket_upgrade()


async def _serve_as(call: TrackedCall, app: Callable[..., Awaitable[None]], *asgi: Any) -> None:
    """A request that waited behind another starts with that one's context."""
    current_call.set(call)
    await app(*asgi)


class _TrackedReply:
    """A `TrackedCall` that uvicorn writes through, so the ledger hears of each write first."""

    was_cut = False

    def __init__(self, protocol: KeptProtocol) -> None:
        self._protocol = protocol
        self._transport = protocol.transport
        self._has_head = self.is_complete = False
        self._position: int | None = None

    def attach(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        cycle.transport = self  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    @property
    def _entry(self) -> LedgerEntry | None:
        is_over = self.is_complete or self._transport.is_closing()
        return None if is_over else self._protocol.entry

    def write(self, data: bytes) -> None:
        protocol = self._protocol
        protocol.written += len(data)
        if data and self._cycle.response_started and (entry := self._entry):
            if self._position is not None and self._has_head:
                entry.end_piece_at(protocol.written - _CRLF, self._position)
                self._position = None
            if self._is_last(data):
                self.is_complete = True
                protocol.end_reply()
            self._has_head = True
        self._transport.write(data)

    def _is_last(self, data: bytes) -> bool:
        cycle = self._cycle
        if cycle.scope["method"] == "HEAD":
            return True
        if not cycle.chunked_encoding:
            return not cycle.expected_content_length
        if not self._has_head:
            return False
        line_end = data.index(b"\r")
        size = int(data[:line_end], 16)
        return not size or len(data) > line_end + size + 2 * _CRLF

    def note_sandbox(self, sandbox_id: str) -> None:
        name = sandbox_id.encode(errors="replace")
        if (entry := self._entry) and name not in entry.text:
            entry.add_text(b" " + name)

    @contextmanager
    def cut_by_restart(self) -> Iterator[None]:
        ledger, own = self._protocol.ledger, self._entry
        entry = ledger.open(NO_SOCKET)
        entry.begin_request(" ".join(ids_in(own.text) if own else ()).encode())
        try:
            yield
        finally:
            ledger.free(entry)

    def follow_command(self, pid: int) -> None:
        if entry := self._entry:
            entry.follow_command(pid)

    def expect_piece(self, position: int) -> None:
        self._position = position

    async def flush(self) -> bool:
        transport = self._transport
        if transport.get_write_buffer_size():
            await asyncio.sleep(0)  # uvloop writes at the end of each turn
        if transport.get_write_buffer_size() and not transport.is_closing():
            transport.set_write_buffer_limits(0)
            try:
                await self._protocol.flow.drain()
            finally:
                if not transport.is_closing():
                    transport.set_write_buffer_limits()
        return not transport.is_closing()
