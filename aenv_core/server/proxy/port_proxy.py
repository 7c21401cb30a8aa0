"""The proxy as the server sees it."""

import asyncio
from collections.abc import Callable

from starlette.types import Receive, Scope, Send
from uvicorn.server import ServerState

from aenv_core.interfaces.frontend import PortTarget
from aenv_core.interfaces.platform import Platform
from aenv_core.interfaces.provider import Host
from aenv_core.server.proxy.exchange import Exchange, race
from aenv_core.server.proxy.websocket import WebSocketHandshake


class PortProxy:
    def __init__(self, platform: Platform, host: Host) -> None:
        self._platform = platform
        self._host = host

    async def http(self, target: PortTarget, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self._platform.sandboxes, target, scope, receive, send)

        async def converse() -> None:
            await race(exchange.pass_reply(), exchange.pass_request_body())

        await exchange.run(converse)

    def websocket_protocol(
        self, resolve: Callable[[Scope], PortTarget | None]
    ) -> type[asyncio.Protocol]:
        """The class for uvicorn's `ws=`. Its `http=` should be `HttpProtocol`."""
        sandboxes, host = self._platform.sandboxes, self._host

        class Protocol(WebSocketHandshake):
            def __init__(self, server_state: ServerState, **_: object) -> None:
                super().__init__(sandboxes, host, resolve, server_state)

        return Protocol
