"""Blocking HTTP to one server.

It is built on http.client, because importing httpx or the SDK takes longer than most commands do.
"""

import http.client
import select
import socket
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from aenv_client import wire
from aenv_client.errors import UnauthenticatedError
from aenv_core.interfaces.provider import ServerAccess

_MAX_ERROR_BYTES = 1 << 16


class Transport:
    """Sends requests, and reuses connections. Threads may share it.

    It follows no redirect and uses no proxy. Each `seconds` limits a silence, not a whole call.
    """

    def __init__(self, server: ServerAccess, read_seconds: float) -> None:
        self.server = server
        self.read_seconds = read_seconds
        self._url = urlsplit(server.url)
        self._tls = wire.tls_context(server) if self._url.scheme == "https" else None
        self._idle: list[tuple[http.client.HTTPConnection, float]] = []

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop()[0].close()

    def call(
        self, method: str, target: str, body: wire.Json | None, seconds: float | None
    ) -> wire.Reply:
        """Call the REST API with the key."""
        content = None if body is None else wire.encode(body)
        try:
            with self.open(
                method, target, wire.api_headers(self.server), content, seconds
            ) as reply:
                return wire.Reply(self.json_of(reply), reply.getheader(wire.NEXT_TOKEN_HEADER))
        except UnauthenticatedError as error:
            raise wire.key_refusal(self.server) from error

    def json_of(self, reply: http.client.HTTPResponse) -> Any:
        with self.guarded():
            content = reply.read()
        return wire.decode(self.server, content)

    @contextmanager
    def open(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] | None,
        seconds: float | None,
    ) -> Iterator[http.client.HTTPResponse]:
        """Send a request, and give its successful reply. Read the reply inside `guarded`."""
        connection = self._connection()
        try:
            connection.sock.settimeout(seconds)
            is_whole = self._send(connection, method, self._url.path + target, headers, body)
            with self.guarded():
                reply = connection.getresponse()
                if not 200 <= reply.status < 300:
                    content = reply.read(_MAX_ERROR_BYTES)
                    raise wire.refusal(self.server, reply.status, reply.reason, content)
            yield reply
        except BaseException:
            connection.close()
            raise
        if is_whole and reply.isclosed() and not reply.will_close:
            self._idle.append((connection, time.monotonic()))
        else:
            connection.close()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns the network's errors into UnreachableError."""
        try:
            yield
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise wire.lost_connection(self.server, cause) from error

    def _connection(self) -> http.client.HTTPConnection:
        with suppress(IndexError):
            connection, since = self._idle.pop()
            if time.monotonic() - since < wire.REUSE_SECONDS:
                return connection
            connection.close()
        place, seconds = self._url.netloc, min(wire.CONNECT_SECONDS, self.read_seconds)
        if self._tls:
            connection = http.client.HTTPSConnection(place, timeout=seconds, context=self._tls)
        else:
            connection = http.client.HTTPConnection(place, timeout=seconds)
        try:
            connection.connect()
        except (OSError, UnicodeError) as error:
            raise wire.connect_failure(self.server, error) from error
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        return connection

    def _send(
        self,
        connection: http.client.HTTPConnection,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | Iterable[bytes] | None,
    ) -> bool:
        """False if the server answered before it had the whole body."""
        if body is None or isinstance(body, bytes):
            with self.guarded():
                connection.request(method, target, body, headers)
            return True
        # `request` could send the body too, but would report a local file's error as the network's.
        with self.guarded():
            connection.request(method, target, None, {**headers, "Transfer-Encoding": "chunked"})
        for chunk in filter(None, body):
            # With TLS, a readable socket need not mean an answer.
            if self._url.scheme == "http" and select.select([connection.sock], [], [], 0)[0]:
                return False
            try:
                connection.send(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            except OSError:
                return False
        with self.guarded():
            connection.send(b"0\r\n\r\n")
        return True
