"""Routes and authenticates calls to the REST API."""

import re
from collections import defaultdict
from urllib.parse import unquote

from starlette.types import Receive, Scope, Send

from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import UnauthenticatedError
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.errors import api_failure, report
from aenv_e2b_api.exchange import Exchange, StatusError
from aenv_e2b_api.rest.routes import ROUTES
from aenv_e2b_api.rest.routing import PARAMETER, Call, Route, Service
from aenv_e2b_api.settings import E2BSettings

_OUR_PATH = re.compile(
    r"/openapi\.json\Z|/aenv/v1/((sandboxes|templates|nodes|runs)/|(keys|records|events)(/|\Z))"
    r"|(/v[0-9]+|/unstable)?"
    r"/(sandboxes|sandboxes-cold|templates|default-templates|snapshots|volumes|volumecontent"
    r"|secrets|teams|nodes|admin|api-keys|access-tokens)(/|\Z)"
)


class RestApi:
    def __init__(self, settings: E2BSettings, platform: Platform, addressing: Addressing) -> None:
        self._service = Service(platform, addressing, settings.max_message_bytes)
        paths: dict[str, dict[str, Route]] = defaultdict(dict)
        for route in ROUTES:
            paths[route.path][route.method] = route
        # A fixed word goes before a parameter in its place, from the left: "{" sorts last.
        self._paths = [
            (re.compile(PARAMETER.sub("([^/]+)", path)), paths[path]) for path in sorted(paths)
        ]

    def claims(self, scope: Scope) -> bool:
        return scope["type"] == "http" and _OUR_PATH.match(scope["path"]) is not None

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            route, parameters = self._find(exchange)
            owner = await self._authenticate(exchange) if route.needs_key else ""
            await route.serve(Call(self._service, exchange, owner, route.statuses[0]), parameters)
        except Exception as error:
            await report(exchange, error, api_failure)

    def _find(self, exchange: Exchange) -> tuple[Route, list[str]]:
        # The raw path, because a template's name may hold an encoded slash.
        path = exchange.scope["raw_path"].decode("latin-1")
        # Never 404, from which the SDK would conclude that the sandbox or template is gone.
        unsupported = f"{exchange.method} {path} is not supported"
        for pattern, methods in self._paths:
            if found := pattern.fullmatch(path):
                if exchange.method not in methods:
                    raise StatusError(405, unsupported, [(b"allow", ", ".join(methods).encode())])
                return methods[exchange.method], [unquote(part) for part in found.groups()]
        raise StatusError(501, unsupported)

    async def _authenticate(self, exchange: Exchange) -> str:
        if not (key := exchange.header(b"x-api-key")):
            raise UnauthenticatedError("the X-API-Key header is missing")
        return await self._service.platform.authenticate(key)
