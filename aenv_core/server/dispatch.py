"""The server's top ASGI app. Every request pays for this step, so it uses no router."""

from collections.abc import Awaitable, Callable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_core.interfaces.frontend import Frontend, PortTarget, SandboxCall
from aenv_core.keyring import Keyring
from aenv_core.model.errors import AenvError, PermissionDeniedError, UnauthenticatedError
from aenv_core.operations.metrics import Metrics
from aenv_core.server.shared_origin import service_worker_refusal, with_safety_headers
from aenv_core.workers.owned_requests import IS_FORWARDED

_STATUSES = {UnauthenticatedError: 401, PermissionDeniedError: 403}
Proxy = Callable[[PortTarget | SandboxCall, Scope, Receive, Send], Awaitable[None]]
Elsewhere = Callable[[PortTarget | SandboxCall], Awaitable[ASGIApp | None]]
"""Returns an app if another worker has the claimed sandbox."""


class MetricsPage:
    """The ASGI app for /metrics. With `guard`, a request needs an admin's key."""

    def __init__(self, metrics: Metrics, guard: Keyring | None = None) -> None:
        self.metrics = metrics
        self._guard = guard

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if self._guard:
                headers = Headers(scope=scope)
                bearer = headers.get("authorization", "").removeprefix("Bearer ")
                owner = await self._guard.authenticate(headers.get("x-api-key", bearer))
                self._guard.require_admin(owner)
            reply = Response(await self.metrics.render(), media_type=CONTENT_TYPE_LATEST)
        except AenvError as error:
            status = _STATUSES.get(type(error), 503)
            reply = JSONResponse({"code": status, "message": str(error)}, status)
        await reply(scope, receive, send)


async def _health(scope: Scope, receive: Receive, send: Send) -> None:
    await JSONResponse({"status": "ok"})(scope, receive, send)


class Dispatcher:
    """Sends a request to a sandbox, else to /health or /metrics, else to a frontend's API."""

    def __init__(
        self,
        frontends: Sequence[Frontend],
        proxy: Proxy,
        metrics: MetricsPage,
        elsewhere: Elsewhere | None = None,
    ) -> None:
        self._frontends = frontends
        self._elsewhere = elsewhere
        self._has_pages = any(getattr(frontend, "has_pages", False) for frontend in frontends)
        self._proxy = proxy
        self._requests = metrics.metrics.requests
        self._own: dict[str, ASGIApp] = {"/health": _health, "/metrics": metrics}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for_sandbox = self._for_sandbox(scope)
        elsewhere = None if IS_FORWARDED in scope else self._elsewhere
        if (
            elsewhere
            and isinstance(for_sandbox, PortTarget | SandboxCall)
            and (other_workers := await elsewhere(for_sandbox))
        ):
            await other_workers(scope, receive, send)
            return

        def count_and_send(message: Message) -> Awaitable[None]:
            if "status" in message:
                self._requests.labels("sandbox" if for_sandbox else "api", message["status"]).inc()
            return send(message)

        claim = for_sandbox or self._for_api(scope)
        if isinstance(claim, PortTarget) and not self._is_named_by_host(claim, scope):
            if error := service_worker_refusal(scope):
                await claim.refuse(error)(scope, receive, count_and_send)
            else:
                reply = with_safety_headers(count_and_send, blocks_scripts=self._has_pages)
                await self._proxy(claim, scope, receive, reply)
        elif isinstance(claim, PortTarget | SandboxCall):
            await self._proxy(claim, scope, receive, count_and_send)
        else:
            await claim(scope, receive, count_and_send)

    def port_target(self, scope: Scope) -> PortTarget | None:
        """Where a WebSocket is to go."""
        claim = self._for_sandbox(scope)
        return claim if isinstance(claim, PortTarget) else None

    def _is_named_by_host(self, target: PortTarget, scope: Scope) -> bool:
        """If the host name alone leads to that sandbox, the request's origin is the sandbox's."""
        host = [field for field in scope["headers"] if field[0] == b"host"]
        bare = {**scope, "headers": host, "path": "/", "raw_path": b"/", "query_string": b""}
        named = self.port_target(bare)
        return named is not None and named.sandbox_id == target.sandbox_id

    def _for_sandbox(self, scope: Scope) -> ASGIApp | SandboxCall | PortTarget | None:
        for frontend in self._frontends:
            if (claim := frontend.for_sandbox(scope)) is not None:
                return claim
        return None

    def _for_api(self, scope: Scope) -> ASGIApp:
        if own := self._own.get(scope["path"]):
            if scope["method"] in ("GET", "HEAD"):
                return own
            refusal = {"code": 405, "message": f"{scope['path']} answers only GET and HEAD"}
            return JSONResponse(refusal, 405, {"allow": "GET, HEAD"})
        for frontend in self._frontends:
            if (app := frontend.for_api(scope)) is not None:
                return app
        message = f"there is no route {scope['method']} {scope['path']}"
        return JSONResponse({"code": 404, "message": message}, 404)
