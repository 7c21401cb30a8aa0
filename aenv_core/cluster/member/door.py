"""The port at which gateways reach a node. Nobody else gets further than its first bytes."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, closing, suppress

from aenv_core.cluster.member.desk import Desk
from aenv_core.cluster.tunnels.encryptor import Encryptor
from aenv_core.cluster.wire import (
    BUFFER_BYTES,
    CALLS,
    PLAIN_TUNNEL,
    TICKET_BYTES,
    TUNNEL,
    Wire,
    receive_exactly,
    tune,
)
from aenv_core.host.tasks import Tasks

_GREETING_SECONDS = 30
_MAX_HEAD_BYTES = 128 * 1024
_REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n"
    b'{"code":403,"message":"this is a node\'s port for gateways: call a gateway"}'
)

logger = logging.getLogger(__name__)


class _Door:
    def __init__(
        self,
        context: ssl.SSLContext,
        encryptor: Encryptor,
        desk: Desk,
        websocket: Callable[[], asyncio.Protocol],
    ) -> None:
        self._encryptor = encryptor
        self._context = context
        self._desk = desk
        self._websocket = websocket
        self._loop = asyncio.get_running_loop()
        self.visits = Tasks()

    async def keep_accepting(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await self._loop.sock_accept(listener)
            except OSError as error:
                logger.warning("Cannot accept a gateway's connection: %s", error)
                await asyncio.sleep(1)
            else:
                self.visits.spawn(self._visit(connection))

    async def _visit(self, connection: socket.socket) -> None:
        wire = None
        with connection, suppress(OSError):
            async with asyncio.timeout(_GREETING_SECONDS):
                tune(connection)
                greeting = await receive_exactly(connection, len(CALLS))
                if greeting == CALLS:
                    wire = await self._secure(connection)
                elif greeting == TUNNEL:
                    with await self._decrypted(connection) as inner:
                        await self._tunnel(inner)
                elif greeting == PLAIN_TUNNEL:
                    await self._tunnel(connection)
                elif greeting:
                    await self._refuse(connection)
        if wire:
            await self._desk.serve(wire)

    async def _secure(self, connection: socket.socket) -> Wire:
        reader = asyncio.StreamReader(BUFFER_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await self._loop.connect_accepted_socket(
            lambda: protocol, _taken(connection), ssl=self._context
        )
        return Wire(
            reader, asyncio.StreamWriter(transport, protocol, reader, self._loop), "a gateway"
        )

    async def _decrypted(self, connection: socket.socket) -> socket.socket:
        with connection:
            try:
                return await self._encryptor.wrap(connection)
            except OSError as error:
                logger.error("A gateway's WebSocket was not opened: %s", error.strerror or error)
                raise

    async def _tunnel(self, connection: socket.socket) -> None:
        ticket = await receive_exactly(connection, TICKET_BYTES)
        if not (answer := self._desk.tickets.pop(ticket, None)):
            return
        await self._loop.sock_sendall(connection, answer)
        head = b""
        while b"\r\n\r\n" not in head:
            more = await self._loop.sock_recv(connection, _MAX_HEAD_BYTES)
            if not more or len(head) > _MAX_HEAD_BYTES:
                return
            head += more
        _, protocol = await self._loop.connect_accepted_socket(self._websocket, _taken(connection))
        protocol.data_received(head)

    async def _refuse(self, connection: socket.socket) -> None:
        await self._loop.sock_sendall(connection, _REFUSAL)
        connection.shutdown(socket.SHUT_WR)
        # Closing with its request unread would reset the connection, and lose the reply.
        await receive_exactly(connection, _MAX_HEAD_BYTES)


def _taken(connection: socket.socket) -> socket.socket:
    return socket.socket(fileno=connection.detach())


@asynccontextmanager
async def open_door(
    listener: socket.socket,
    context: ssl.SSLContext,
    encryptor: Encryptor,
    desk: Desk,
    websocket: Callable[[], asyncio.Protocol],
) -> AsyncIterator[None]:
    """`websocket` makes the protocol that serves an upgrade request."""
    door = _Door(context, encryptor, desk, websocket)
    with closing(encryptor):
        async with aclosing(door.visits), aclosing(desk), aclosing(Tasks()) as accepting:
            accepting.spawn(door.keep_accepting(listener))
            accepting.spawn(encryptor.start_early())
            yield
