"""The proxy as the server sees it."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive, Scope, Send
from uvicorn.server import ServerState

from aenv_core.interfaces.frontend import PortTarget, SandboxCall
from aenv_core.server.proxy.exchange import Enter, Exchange, race
from aenv_core.server.proxy.websocket import Relay, WebSocketHandshake


class PortProxy:
    def __init__(self, enter: Enter, relay: Relay) -> None:
        self._enter = enter
        self._relay = relay

    async def http(
        self, claim: PortTarget | SandboxCall, scope: Scope, receive: Receive, send: Send
    ) -> None:
        if isinstance(claim, SandboxCall):
            return await claim.app(scope, receive, send)
        exchange = Exchange(self._enter, claim, scope, receive, send)

        async def converse() -> None:
            await race(exchange.pass_reply(), exchange.pass_request_body())

        return await exchange.run(converse)

    def websocket_protocol(
        self, resolve: Callable[[Scope], PortTarget | None]
    ) -> type[asyncio.Protocol]:
        """The class for uvicorn's `ws=`. Its `http=` should be `HttpProtocol`."""
        enter, relay = self._enter, self._relay

        class Protocol(WebSocketHandshake):
            def __init__(self, server_state: ServerState, **_: object) -> None:
                super().__init__(enter, relay, resolve, server_state)

        return Protocol
