"""Passes requests for a sandbox to its node, with their bodies streaming both ways."""

import asyncio
import hmac
import itertools
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from starlette.types import Message, Receive, Scope, Send

from aenv_core.cluster.calls import NodeControl
from aenv_core.cluster.gateway.forwarding import ForwardedRequest
from aenv_core.cluster.gateway.link import NotSentError
from aenv_core.cluster.gateway.remote import RemoteNode
from aenv_core.cluster.gateway.router import SandboxRouter
from aenv_core.cluster.tunnels.encryptor import Encryptor
from aenv_core.cluster.wire import PLAIN_TUNNEL, TICKET_BYTES, TUNNEL, WireError, receive_exactly
from aenv_core.host.descriptors import closing_on_failure
from aenv_core.host.retries import retry
from aenv_core.interfaces.frontend import PortTarget, SandboxCall
from aenv_core.model.errors import AenvError, UnavailableError, UnsupportedError

_TICKET_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Tunnel:
    """What the port proxy dials in place of a sandbox. The node sees when the sandbox ends."""

    router: SandboxRouter
    encryptor: Encryptor
    sandbox_id: str
    ending: None = None

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    on_save = on_end

    async def dial(self, port: int) -> socket.socket:
        return await self.router.run_on_node(self.sandbox_id, None, self._open)

    async def _open(self, node: RemoteNode) -> socket.socket:
        # The node says over TLS whether it can encrypt, so nobody in between can turn that off.
        try:
            admission = await node.call(NodeControl.admit_tunnel, self.sandbox_id)
        except UnsupportedError:
            admission = await node.call(NodeControl.admit_plain_tunnel, self.sandbox_id)
            logger.warning("A WebSocket to node %s is not encrypted: upgrade it", node.name)
            with node.link.connecting():
                return await _present_ticket(node, await node.link.dial(PLAIN_TUNNEL), admission)
        with node.link.connecting(), await node.link.dial(TUNNEL) as connection:
            return await _present_ticket(node, await self.encryptor.wrap(connection), admission)


async def _present_ticket(
    node: RemoteNode, connection: socket.socket, admission: tuple[str, str]
) -> socket.socket:
    """Returns the connection once the node has taken the ticket, and else closes it."""
    ticket, expected = map(bytes.fromhex, admission)
    with closing_on_failure(connection):
        async with asyncio.timeout(_TICKET_SECONDS):
            await asyncio.get_running_loop().sock_sendall(connection, ticket)
            answer = await receive_exactly(connection, TICKET_BYTES)
        if not hmac.compare_digest(answer, expected):
            raise UnavailableError(f"node {node.name} did not honour its own ticket")
    return connection


class TrafficForwarder:
    """Forwards sandboxes' HTTP requests, and opens tunnels for their WebSockets."""

    def __init__(self, router: SandboxRouter, encryptor: Encryptor) -> None:
        self._encryptor = encryptor
        self._router = router
        self._is_stopping = False

    def prepare_to_stop(self) -> None:
        """From now on a client that leaves counts as cut off, so nodes keep its output."""
        self._is_stopping = True

    async def tunnel(self, sandbox_id: str) -> _Tunnel:
        return _Tunnel(self._router, self._encryptor, sandbox_id)

    async def pass_on(
        self, claim: PortTarget | SandboxCall, scope: Scope, receive: Receive, send: Send
    ) -> None:
        # A chunked body may not begin before the reply has.
        is_chunked = any(name == b"transfer-encoding" for name, _ in scope["headers"])
        first: Message = {"more_body": True} if is_chunked else await receive()
        if first.get("type") == "http.disconnect":
            return
        try:
            sandbox_id = claim.sandbox_id if isinstance(claim, PortTarget) else await claim.locate()
            request = ForwardedRequest(
                sandbox_id, scope, first, receive, send, lambda: self._is_stopping
            )
            await self._router.run_or_move(sandbox_id, None, request.to_node)
        except AenvError as error:
            await claim.refuse(error)(scope, receive, send)
            return
        if cut := request.cut_command:
            with suppress(AenvError, TimeoutError):
                async with asyncio.timeout(request.lost_seconds):
                    await self._report_cut(sandbox_id, *cut)
            await request.until_sent()

    async def _report_cut(self, sandbox_id: str, pid: int, position: int) -> None:
        """Returns once the node is back or lost, since the SDK checks health after a cut."""

        async def tell(node: RemoteNode) -> None:
            try:
                await node.call(NodeControl.note_cut_stream, sandbox_id, pid, position)
            except WireError as error:  # the call is safe to repeat
                raise NotSentError(str(error)) from error

        attempt = partial(self._router.run_on_node, sandbox_id, None, tell)
        await retry(attempt, itertools.repeat(0), lambda error: isinstance(error, NotSentError))
