"""The port at which gateways reach a node. A stranger gets no further than the TLS handshake."""

import asyncio
import logging
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field

from aenv_core.cluster.member.rpc_server import RpcServer
from aenv_core.cluster.tunnels.encryptor import Encryptor
from aenv_core.cluster.wire import (
    BUFFER_BYTES,
    PLAIN_TUNNEL,
    RPC,
    TICKET_BYTES,
    TUNNEL,
    Wire,
    receive_exactly,
    set_tcp_options,
)
from aenv_core.host._accepting import accept
from aenv_core.host.tasks import Tasks

_GREETING_SECONDS = 30
_MAX_HEAD_BYTES = 128 * 1024
_REFUSAL = (
    b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-type: application/json\r\n\r\n"
    b'{"code":403,"message":"this is a node\'s port for gateways: call a gateway"}'
)

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class NodeListener:
    """Accepts connections, and treats each as its greeting says: as calls, or as a tunnel."""

    _context: ssl.SSLContext
    _encryptor: Encryptor
    _server: RpcServer
    _websocket: Callable[[], asyncio.Protocol]
    """Makes the protocol for an upgrade request."""
    _connections: Tasks = field(default_factory=Tasks)
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        tasks = Tasks()
        with closing(self._encryptor):
            async with aclosing(self._connections), aclosing(self._server), aclosing(tasks):
                tasks.spawn(self._keep_accepting(listener))
                tasks.spawn(self._encryptor.start_early())
                yield

    async def _keep_accepting(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            self._connections.spawn(self._serve(await accept(listener)))

    async def _serve(self, connection: socket.socket) -> None:
        wire = None
        with connection, suppress(OSError):
            async with asyncio.timeout(_GREETING_SECONDS):
                set_tcp_options(connection)
                greeting = await receive_exactly(connection, len(RPC))
                if greeting == RPC:
                    wire = await self._start_tls(connection)
                elif greeting == TUNNEL:
                    with await self._decrypted(connection) as inner:
                        await self._serve_tunnel(inner)
                elif greeting == PLAIN_TUNNEL:
                    await self._serve_tunnel(connection)
                elif greeting:
                    await self._refuse(connection)
        if wire:
            await self._server.serve(wire)

    async def _start_tls(self, connection: socket.socket) -> Wire:
        reader = asyncio.StreamReader(BUFFER_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        transport, _ = await self._loop.connect_accepted_socket(
            lambda: protocol, _detached(connection), ssl=self._context
        )
        writer = asyncio.StreamWriter(transport, protocol, reader, self._loop)
        return Wire(reader, writer, "a gateway")

    async def _decrypted(self, connection: socket.socket) -> socket.socket:
        with connection:
            try:
                return await self._encryptor.wrap(connection)
            except OSError as error:
                logger.error("A gateway's WebSocket was not opened: %s", error.strerror or error)
                raise

    async def _serve_tunnel(self, connection: socket.socket) -> None:
        ticket = await receive_exactly(connection, TICKET_BYTES)
        if not (answer := await self._server.redeem(ticket)):
            return
        await self._loop.sock_sendall(connection, answer)
        head = b""
        while b"\r\n\r\n" not in head:
            more = await self._loop.sock_recv(connection, _MAX_HEAD_BYTES)
            if not more or len(head) > _MAX_HEAD_BYTES:
                return
            head += more
        _, protocol = await self._loop.connect_accepted_socket(
            self._websocket, _detached(connection)
        )
        protocol.data_received(head)

    async def _refuse(self, connection: socket.socket) -> None:
        await self._loop.sock_sendall(connection, _REFUSAL)
        connection.shutdown(socket.SHUT_WR)
        # Closing with the request unread would reset the connection, and lose the reply.
        await receive_exactly(connection, _MAX_HEAD_BYTES)


def _detached(connection: socket.socket) -> socket.socket:
    return socket.socket(fileno=connection.detach())
