"""Hands each request to whoever claims it. Every request pays for this, so it has no router."""

from collections.abc import Awaitable, Callable, Sequence

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_core.interfaces.frontend import Frontend, PortTarget, SandboxCall

Proxy = Callable[[PortTarget | SandboxCall, Scope, Receive, Send], Awaitable[None]]


class Dispatcher:
    def __init__(self, frontends: Sequence[Frontend], proxy: Proxy) -> None:
        self._frontends = frontends
        self._proxy = proxy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        claim = self._for_sandbox(scope) or self._for_api(scope)
        if isinstance(claim, PortTarget | SandboxCall):
            await self._proxy(claim, scope, receive, send)
        else:
            await claim(scope, receive, send)

    def port_target(self, scope: Scope) -> PortTarget | None:
        """Where a WebSocket is to go."""
        claim = self._for_sandbox(scope)
        return claim if isinstance(claim, PortTarget) else None

    def _for_sandbox(self, scope: Scope) -> ASGIApp | SandboxCall | PortTarget | None:
        for frontend in self._frontends:
            if (claim := frontend.for_sandbox(scope)) is not None:
                return claim
        return None

    def _for_api(self, scope: Scope) -> ASGIApp:
        if scope["path"] == "/health":
            if scope["method"] in ("GET", "HEAD"):
                return JSONResponse({"status": "ok"})
            refusal = {"code": 405, "message": "/health answers only GET and HEAD"}
            return JSONResponse(refusal, 405, {"allow": "GET, HEAD"})
        for frontend in self._frontends:
            if (app := frontend.for_api(scope)) is not None:
                return app
        message = f"there is no route {scope['method']} {scope['path']}"
        return JSONResponse({"code": 404, "message": message}, 404)
