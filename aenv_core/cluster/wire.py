"""A connection from a gateway to a node. It carries one request and its reply at a time.

It opens with `CALLS` and mutual TLS. A message is a head in JSON and, if the head says so, a body
in pieces. The two bodies can flow at once. Closing the connection abandons the request.

In a command's stream, if the gateway asks for it, a head before each piece says how far in the
output that piece ends. The gateway then tells a client that leaves from a stream that is cut, by a
head of its own.
"""

import asyncio
import json
import socket
import struct
from collections.abc import AsyncIterator
from enum import IntEnum
from typing import Any

from aenv_core.model.errors import UnavailableError

CALLS = b"aenv1c"
TUNNEL = b"aenv1s"
"""Opens a connection for one WebSocket. Mutual TLS follows, and inside that a ticket."""
PLAIN_TUNNEL = b"aenv1t"
"""The same without TLS, while an upgrade has left one of the two on a release that lacks it."""
TICKET_BYTES = 32
BUFFER_BYTES = 256 * 1024

Head = dict[str, Any]

_FRAME = struct.Struct(">BI")
_MAX_FRAME_BYTES = 256 << 20
_KEEPALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


class Frame(IntEnum):
    HEAD = 1
    PIECE = 2
    LAST_PIECE = 3


class BrokenError(UnavailableError):
    """The connection failed."""


def tune(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


async def receive_exactly(connection: socket.socket, size: int) -> bytes:
    """Less only if the peer has closed."""
    loop, data = asyncio.get_running_loop(), b""
    while len(data) < size and (more := await loop.sock_recv(connection, size - len(data))):
        data += more
    return data


class Wire:
    """Whatever waits raises BrokenError once the connection has failed."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, peer: str
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._cause = f"the connection to {peer} broke"
        self.is_sending = False
        """A body of ours is unfinished."""
        self.is_receiving = False
        self.was_aborted = False
        self.head_bytes = 0
        """The size of the last head that was read."""

    @property
    def is_open(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    def _write(self, kind: Frame, payload: bytes) -> None:
        if not self._writer.is_closing():
            self._writer.write(_FRAME.pack(kind, len(payload)) + payload)

    def send_head(self, head: Head, *, has_body: bool = False) -> None:
        self.is_sending = has_body
        self._write(Frame.HEAD, json.dumps({**head, "has_body": has_body}).encode())

    async def send_piece(self, piece: bytes, *, more: bool) -> None:
        self.is_sending = more
        self._write(Frame.PIECE if more else Frame.LAST_PIECE, piece)
        try:
            await self._writer.drain()
        except OSError as error:
            raise BrokenError(self._cause) from error

    async def read(self) -> Head | bytes:
        try:
            kind, size = _FRAME.unpack(await self._reader.readexactly(_FRAME.size))
            if size > _MAX_FRAME_BYTES:
                raise BrokenError(f"{self._cause}: a frame has {size} bytes")
            payload = await self._reader.readexactly(size)
        except (OSError, EOFError) as error:
            raise BrokenError(self._cause) from error
        if kind != Frame.HEAD:
            self.is_receiving = kind == Frame.PIECE
            return payload
        head: Head = json.loads(payload)
        self.is_receiving, self.head_bytes = head["has_body"], size
        return head

    async def read_head(self) -> Head:
        head = await self.read()
        assert isinstance(head, dict)
        return head

    async def pieces(self) -> AsyncIterator[bytes]:
        while self.is_receiving:
            piece = await self.read()
            assert isinstance(piece, bytes)
            yield piece

    def close(self) -> None:
        """What has been written is still sent."""
        self._writer.close()

    def abort(self, cause: str | None = None) -> None:
        self._cause, self.was_aborted = cause or self._cause, True
        self._writer.transport.abort()
