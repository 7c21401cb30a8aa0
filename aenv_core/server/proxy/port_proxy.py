"""The port proxy's entry points for the server."""

import asyncio
from collections.abc import Callable
from functools import partial

from starlette.types import Receive, Scope, Send

from aenv_core.host.tasks import race
from aenv_core.interfaces.frontend import PortTarget, SandboxCall
from aenv_core.server.proxy.request import EnterSandbox, ProxiedRequest
from aenv_core.server.proxy.reuse import ReusedConnections
from aenv_core.server.proxy.websocket import SpawnRelay, WebSocketHandshake


class PortProxy:
    """Serves the requests that name a sandbox: HTTP as an ASGI call, WebSockets as a protocol."""

    def __init__(self, enter: EnterSandbox, relay: SpawnRelay) -> None:
        self._enter = enter
        self._relay = relay
        self._reused = ReusedConnections()

    async def http(
        self, claim: PortTarget | SandboxCall, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if isinstance(claim, SandboxCall):
            return await claim.app(scope, receive, send)
        proxied = ProxiedRequest(self._enter, claim, scope, receive, send, self._reused)
        return await proxied.run(lambda: race(proxied.pass_reply(), proxied.pass_request_body()))

    def websocket_protocol(
        self, resolve: Callable[[Scope], PortTarget | None]
    ) -> Callable[..., asyncio.Protocol]:
        """The factory for uvicorn's `ws=`. uvicorn's `http=` should be `HttpProtocol`."""
        return partial(WebSocketHandshake, self._enter, self._relay, resolve)
