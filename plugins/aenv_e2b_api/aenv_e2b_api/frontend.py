"""Sends each request to the REST API, to envd or to a sandbox's port."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_core.interfaces.frontend import Frontend, PortTarget, SandboxCall
from aenv_core.interfaces.platform import Platform
from aenv_core.interfaces.provider import Provider
from aenv_core.model.errors import InvalidRequestError
from aenv_e2b_api.addressing import (
    ENVD_PORT,
    Addressing,
    addressed_to_envd,
    has_proxy_prefix,
    without_proxy_prefix,
)
from aenv_e2b_api.envd.app import EnvdApi
from aenv_e2b_api.envd.watchers import Watchers
from aenv_e2b_api.errors import sandbox_refusal
from aenv_e2b_api.ingress import admit
from aenv_e2b_api.rest.app import API_PATH, RestApi
from aenv_e2b_api.rest.routing import ApiState
from aenv_e2b_api.settings import E2BSettings


class E2BFrontend:
    """The `Frontend` that the server asks who should serve each request."""

    def __init__(self, settings: E2BSettings, platform: Platform, watchers: Watchers) -> None:
        self._platform = platform
        self._addressing = Addressing(platform.proxy_domains)
        state = ApiState(
            platform, self._addressing, settings.max_message_bytes, settings.image_labels
        )
        self._rest = RestApi(state)
        self._envd = EnvdApi(settings, platform.sandboxes, watchers)

    def for_sandbox(self, scope: Scope) -> ASGIApp | SandboxCall | PortTarget | None:
        try:
            address = self._addressing.find(scope["headers"])
        except InvalidRequestError as error:
            return sandbox_refusal(error)
        if address is None:
            return self._for_unnamed_sandbox(scope)
        if address.port == ENVD_PORT:
            return self._for_envd(address.sandbox_id, address.inner_request(scope))
        check = partial(admit, self._platform, address)
        return PortTarget(address.sandbox_id, address.port, sandbox_refusal, address.headers, check)

    def _for_unnamed_sandbox(self, scope: Scope) -> ASGIApp | SandboxCall | None:
        request = without_proxy_prefix(scope)
        if request["path"] == "/files" and b"signature=" in scope["query_string"]:
            return self._for_signed_url(scope, request)
        if has_proxy_prefix(scope):
            missing = "/proxy needs the headers x-agentenv-sandbox-id and x-agentenv-target-port"
            return sandbox_refusal(InvalidRequestError(missing))
        return None

    def _for_envd(self, sandbox_id: str, request: Scope) -> SandboxCall:
        async def locate() -> str:
            return sandbox_id

        return SandboxCall(self._envd_app(sandbox_id, request), locate, sandbox_refusal)

    def _for_signed_url(self, scope: Scope, request: Scope) -> SandboxCall:
        async def locate() -> str:
            signer = await self._envd.find_signer(request)
            # The sandbox's node then checks one token, and need not search again.
            scope["headers"] = addressed_to_envd(scope["headers"], signer)
            return signer

        return SandboxCall(self._envd_app(None, request), locate, sandbox_refusal)

    def _envd_app(self, sandbox_id: str | None, request: Scope) -> ASGIApp:
        async def serve(_: Scope, receive: Receive, send: Send) -> None:
            await self._envd.serve(sandbox_id, request, receive, send)

        return serve

    def for_api(self, scope: Scope) -> ASGIApp | None:
        return self._rest if scope["type"] == "http" and API_PATH.match(scope["path"]) else None


@asynccontextmanager
async def open_frontend(settings: E2BSettings, platform: Platform) -> AsyncIterator[Frontend]:
    async with aclosing(Watchers(settings.max_watchers_per_sandbox)) as watchers:
        yield E2BFrontend(settings, platform, watchers)


PROVIDER = Provider(api_version=1, settings=E2BSettings, open=open_frontend)
