"""uvicorn's HTTP/1.1 protocol, mended where it loses bytes or keeps too many."""

import asyncio
import sys
from typing import cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class HttpProtocol(HttpToolsProtocol):
    """uvicorn's own drops the bytes that arrive together with an upgrade request."""

    _reading = b""
    _replay = b""

    def data_received(self, data: bytes) -> None:
        while data:
            self._reading = data
            super().data_received(data)
            data, self._reading, self._replay = self._replay, b"", b""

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
