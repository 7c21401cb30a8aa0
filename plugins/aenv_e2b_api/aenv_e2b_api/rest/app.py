"""The REST API as an ASGI app: Starlette's router over the routes, with the check of the key.

Not FastAPI, which took over 100 µs more of CPU for each request, and 0.5 s more at each start.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import unquote

from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from aenv_core.model.errors import UnauthenticatedError
from aenv_e2b_api.errors import api_failure, send_error
from aenv_e2b_api.exchange import Exchange, StatusError
from aenv_e2b_api.rest.routing import ApiCall, ApiRoute, ApiState, all_routes

API_PATH = re.compile(
    r"/openapi\.json\Z|/aenv/v1/((sandboxes|templates|nodes|runs|volumes)/|(groups|keys|records|recordings|events)(/|\Z))"
    r"|(/v[0-9]+|/unstable)?"
    r"/(sandboxes|sandboxes-cold|templates|default-templates|snapshots|volumes|volumecontent"
    r"|secrets|teams|nodes|admin|api-keys|access-tokens)(/|\Z)"
)
"""The paths that this API answers, with those of E2B's that it refuses as unsupported."""


class RestApi:
    """Serves the requests whose paths match `API_PATH`."""

    def __init__(self, state: ApiState) -> None:
        by_path: dict[str, dict[str, ApiRoute]] = defaultdict(dict)
        for route in all_routes():
            by_path[route.path][route.method] = route
        # The router tries paths in order, so the busiest come first. "{" sorts after letters,
        # which puts /sandboxes/metrics before /sandboxes/{sandboxID}.
        paths = sorted(by_path, key=lambda path: ("/sandboxes" not in path, path))
        routes = [Route(path, _Endpoint(state, by_path[path])) for path in paths]
        self._router = Router(routes, redirect_slashes=False, default=_Endpoint(state, {}))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Routed by the raw path, because a template's name may hold an encoded slash.
        await self._router({**scope, "path": scope["raw_path"].decode("latin-1")}, receive, send)


class _Endpoint:
    """Serves all the methods of one path."""

    def __init__(self, state: ApiState, by_method: Mapping[str, ApiRoute]) -> None:
        self._state = state
        self._by_method = by_method

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            route = self._by_method.get(exchange.method)
            if route is None:
                raise self._unsupported(exchange)
            owner = await self._authenticate(exchange) if route.needs_key else ""
            call = ApiCall(self._state, exchange, owner, route.statuses[0])
            await route.serve(call, map(unquote, scope["path_params"].values()))
        except Exception as error:
            await send_error(exchange, error, api_failure)

    def _unsupported(self, exchange: Exchange) -> StatusError:
        # Never 404, from which the SDK would conclude that the sandbox or template is gone.
        message = f"{exchange.method} {exchange.path} is not supported"
        if not self._by_method:
            return StatusError(501, message)
        return StatusError(405, message, [(b"allow", ", ".join(self._by_method).encode())])

    async def _authenticate(self, exchange: Exchange) -> str:
        if not (key := exchange.header(b"x-api-key")):
            raise UnauthenticatedError("the X-API-Key header is missing")
        return await self._state.platform.authenticate(key)
