"""uvicorn's HTTP/1.1 protocol, mended where it loses bytes or keeps too many."""

import asyncio
import json
import sys
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

_MAX_HEAD_BYTES = 64 * 1024
_TOO_LARGE = 431, "the request's URL and headers are over 64 KiB"
_HEAD_SECONDS = 120.0
_UNWANTED_BODY_SECONDS = 120.0


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's own drops the bytes that arrive together with an upgrade request."""

    _reading = b""
    _replay = b""
    _held_bytes = 0
    """Read since the parser last gave a whole head or a piece of a body."""

    _is_in_head = False
    _impatience: asyncio.TimerHandle | None = None
    _is_in_body = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # uvicorn closes an idle connection only after its first reply.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_wait()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        self._is_in_head = True
        super().on_message_begin()
        self.scope["state"]["transport"] = self.transport  # a gateway chooses how a stream ends

    def _end_wait(self) -> None:
        self._is_in_head = self._is_in_body = False
        if self._impatience:
            self._impatience.cancel()
            self._impatience = None

    def data_received(self, data: bytes) -> None:
        while data:
            self._reading = data
            self._held_bytes += len(data)
            super().data_received(data)
            data, self._reading, self._replay = self._replay, b"", b""
        if self._held_bytes > _MAX_HEAD_BYTES:
            self._refuse(*_TOO_LARGE)
        elif self._is_in_head and not self._impatience and not self._is_serving():
            late = f"the request's URL and headers took over {_HEAD_SECONDS:g} seconds"
            self._impatience = self.loop.call_later(_HEAD_SECONDS, self._refuse, 408, late)

    def _is_serving(self) -> bool:
        """A head that is pipelined behind a request may not be read until that has ended."""
        return bool(self.cycle and not self.cycle.response_complete)

    def on_headers_complete(self) -> None:
        self._end_wait()
        # The reads may hold a body too, so only the head's own size decides.
        if self._held_bytes > _MAX_HEAD_BYTES:
            size = len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)
            if size > _MAX_HEAD_BYTES:
                self._refuse(*_TOO_LARGE)
                raise httptools.HttpParserError("stops the parser")
        self._held_bytes = 0
        self._is_in_body = True
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._end_wait()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        """The rest of a body that was answered early is dropped, and has a deadline."""
        if self.cycle.response_complete:  # or it belongs to a later, pipelined request
            self.cycle.body = bytearray()
            if self._is_in_body and not self._impatience:
                self._impatience = self.loop.call_later(
                    _UNWANTED_BODY_SECONDS, self.transport.close
                )
        super().on_response_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def send_400_response(self, msg: str) -> None:
        self._refuse(400, "the request is not valid HTTP")

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        is_replying = (
            self.cycle and self.cycle.response_started and not self.cycle.response_complete
        )
        if not is_replying:
            body = json.dumps({"code": status, "message": message}).encode()
            fields = b"content-type: application/json\r\nconnection: close\r\ncontent-length: "
            self.transport.write(
                b"%s%s%d\r\n\r\n%s" % (STATUS_LINE[status], fields, len(body), body)
            )
        self.transport.close()

    def _should_upgrade(self) -> bool:
        """Asked only when the parser stops at a head. Yes keeps the request from the app."""
        return super()._should_upgrade() or self.scope["method"] != "CONNECT"

    def handle_websocket_upgrade(self) -> None:
        upgrade = cast(httptools.HttpParserUpgrade, sys.exception())
        rest = self._reading[upgrade.args[0] :]
        if super()._should_upgrade():
            super().handle_websocket_upgrade()
            cast(asyncio.Protocol, self.transport.get_protocol()).data_received(rest)
        else:
            self._decline_upgrade(rest)

    def _decline_upgrade(self, rest: bytes) -> None:
        """The parser skips the body of any upgrade, so a new one reads the request without it."""
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % field for field in self.headers if field[0] != b"upgrade"]
        self._replay = b"\r\n".join([*lines, b"", rest])
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
