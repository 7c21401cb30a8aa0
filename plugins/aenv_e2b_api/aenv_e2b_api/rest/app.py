"""Routes and authenticates calls to the REST API."""

import re
from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import unquote

from starlette.types import Receive, Scope, Send

from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import UnauthenticatedError
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.errors import api_failure, report
from aenv_e2b_api.exchange import Exchange, StatusError
from aenv_e2b_api.rest.listing import list_sandboxes
from aenv_e2b_api.rest.network import update_network
from aenv_e2b_api.rest.pauses import PauseRoutes
from aenv_e2b_api.rest.sandboxes import SandboxRoutes
from aenv_e2b_api.rest.snapshots import SnapshotRoutes
from aenv_e2b_api.rest.templates import TemplateRoutes
from aenv_e2b_api.rest.uploads import UploadRoutes
from aenv_e2b_api.settings import E2BSettings

Handler = Callable[..., Awaitable[None]]
"""Takes the exchange, the owner and the path's parameters."""

_E2B_PATH = re.compile(
    r"/aenv/v1/sandboxes/|(/v[0-9]+|/unstable)?"
    r"/(sandboxes|templates|default-templates|snapshots|volumes|volumecontent|secrets|teams)(/|\Z)"
)


def _pattern(route: str) -> re.Pattern[str]:
    return re.compile(route.replace("*", "([^/]+)"))


_SIGNED_UPLOAD = _pattern("PUT /templates/[^/]+/files/*")


class RestApi:
    def __init__(self, settings: E2BSettings, platform: Platform, addressing: Addressing) -> None:
        self._platform = platform
        self._uploads = UploadRoutes(platform)
        sandboxes = SandboxRoutes(platform.sandboxes, addressing, settings.max_message_bytes)
        pauses = PauseRoutes(platform.sandboxes, addressing, settings.max_message_bytes)
        snapshots = SnapshotRoutes(platform, settings.max_message_bytes)
        listing = partial(list_sandboxes, platform)
        templates = TemplateRoutes(platform.templates, settings.max_message_bytes)
        routes: dict[str, Handler] = {
            "POST /v2/sandboxes": sandboxes.create,
            "DELETE /sandboxes/*": sandboxes.kill,
            "POST /sandboxes": partial(sandboxes.create, default_timeout=15),
            "POST (?:/v2)?/sandboxes/*/connect": pauses.connect,
            "POST /sandboxes/*/pause": pauses.pause,
            "POST /sandboxes/*/resume": pauses.resume,
            "POST /aenv/v1/sandboxes/*/rollback": pauses.rollback,
            "POST /aenv/v1/sandboxes/*/wait": pauses.wait,
            "POST /sandboxes/*/fork": sandboxes.fork,
            "POST /sandboxes/*/snapshots": snapshots.create,
            "GET /snapshots": snapshots.list,
            "POST /sandboxes/*/timeout": sandboxes.set_timeout,
            "PUT /sandboxes/*/network": partial(
                update_network, platform.sandboxes, settings.max_message_bytes
            ),
            "GET /sandboxes/(?!metrics$)*": sandboxes.info,
            "GET /v2/sandboxes": partial(
                listing, default_limit=100, default_states="running,paused"
            ),
            "GET /sandboxes": partial(listing, default_limit=None, default_states="running"),
            "POST /v3/templates": templates.register_build,
            "POST /v2/templates/*/builds/*": templates.start_build,
            "GET /templates/*/builds/*/status": templates.build_status,
            "GET /templates/aliases/*": templates.alias,
            "GET /templates/*/tags": templates.tags,
            "DELETE /templates/(?!tags$)*": templates.delete,
            "GET /templates/*/files/*": self._uploads.look_up,
        }
        self._routes = [(_pattern(route), handler) for route, handler in routes.items()]

    def claims(self, scope: Scope) -> bool:
        return scope["type"] == "http" and _E2B_PATH.match(scope["path"]) is not None

    async def serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._dispatch(exchange)
        except Exception as error:
            await report(exchange, error, api_failure)

    async def _dispatch(self, exchange: Exchange) -> None:
        # The raw path, because a template's name may hold an encoded slash.
        line = f"{exchange.method} {exchange.scope['raw_path'].decode('latin-1')}"
        if upload := _SIGNED_UPLOAD.fullmatch(line):
            return await self._uploads.put(exchange, upload[1])
        key = exchange.header(b"x-api-key")
        if not key:
            raise UnauthenticatedError("the X-API-Key header is missing")
        owner = await self._platform.authenticate(key)
        for pattern, handler in self._routes:
            if found := pattern.fullmatch(line):
                return await handler(exchange, owner, *map(unquote, found.groups()))
        # Never 404, from which the SDK would conclude that the sandbox or template is gone.
        raise StatusError(501, f"{line} is not supported")
