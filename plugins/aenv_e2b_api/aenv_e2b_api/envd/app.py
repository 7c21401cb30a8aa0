"""Routes envd's requests. A paused sandbox is woken only after the caller has been checked."""

from starlette.types import Receive, Scope, Send

from aenv_core.host.tree_format import TREE_PATH
from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import UnauthenticatedError
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.envd import filesystem, process, rpc, status
from aenv_e2b_api.envd.download import download
from aenv_e2b_api.envd.signatures import Signature, wrong_signature
from aenv_e2b_api.envd.signers import Signers
from aenv_e2b_api.envd.trees import transfer_tree
from aenv_e2b_api.envd.upload import upload
from aenv_e2b_api.envd.watchers import Watchers
from aenv_e2b_api.errors import sandbox_failure, send_error
from aenv_e2b_api.exchange import Exchange, StatusError, parse_query
from aenv_e2b_api.settings import E2BSettings
from aenv_e2b_api.tokens import opens


class EnvdApi:
    """Serves envd's port for every sandbox."""

    def __init__(self, settings: E2BSettings, sandboxes: Sandboxes, watchers: Watchers) -> None:
        self._sandboxes = sandboxes
        self._signers = Signers(sandboxes)
        self._max_message = settings.max_message_bytes
        self._methods = process.methods() | filesystem.methods(watchers)

    async def serve(
        self, sandbox_id: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """`sandbox_id` is None for a signed URL, which names no sandbox."""
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        exchange = Exchange(scope, receive, send)
        try:
            if sandbox_id is None or exchange.path == "/files":
                await self._transfer(exchange, sandbox_id)
            else:
                await self._route(exchange, await self._sandboxes.find(sandbox_id))
        except Exception as error:
            await send_error(exchange, error, sandbox_failure)

    async def _route(self, exchange: Exchange, sandbox: Sandbox) -> None:
        if exchange.path == "/health":
            _check_method(exchange, "GET", "HEAD")
            # The SDK asks this when a pause has cut its request, so the sandbox must stay paused.
            await self._sandboxes.enter(sandbox.id, wake=False)
            return await exchange.reply_empty()
        _check_token(exchange, sandbox)
        if exchange.path in ("/metrics", "/envs"):
            return await self._describe(exchange, sandbox)
        if exchange.path == TREE_PATH:
            _check_method(exchange, "GET", "POST")
            running = await self._sandboxes.enter(sandbox.id)
            return await transfer_tree(exchange, running, self._max_message)
        method = self._methods.get(exchange.path)
        if method is None:
            raise StatusError(501, f"{exchange.method} {exchange.path!r} is not supported")
        _check_method(exchange, "POST")
        running = await self._sandboxes.enter(sandbox.id)
        return await rpc.serve(method, exchange, running, self._max_message)

    async def _describe(self, exchange: Exchange, sandbox: Sandbox) -> None:
        _check_method(exchange, "GET")
        await self._sandboxes.enter(sandbox.id, wake=False)
        if exchange.path == "/envs":
            return await exchange.reply(200, {**status.e2b_variables(sandbox), **sandbox.env})
        return await exchange.reply(200, await status.metrics(self._sandboxes, sandbox))

    async def find_signer(self, scope: Scope) -> str:
        query = dict(parse_query(scope["query_string"].decode(errors="replace")))
        return await self._signers.find(Signature(query, scope["method"]))

    async def _transfer(self, exchange: Exchange, sandbox_id: str | None) -> None:
        _check_method(exchange, "GET", "POST")
        query = exchange.query("path", "username", "signature", "signature_expiration")
        if sandbox_id is None:
            sandbox_id = await self.find_signer(exchange.scope)
        else:
            sandbox = await self._sandboxes.find(sandbox_id)
            if "signature" not in query:
                _check_token(exchange, sandbox)
            elif not Signature(query, exchange.method).is_by(sandbox.access_token):
                raise wrong_signature()
        files = (await self._sandboxes.enter(sandbox_id)).files
        transfer = download if exchange.method == "GET" else upload
        await transfer(exchange, files, query.get("path"), query.get("username") or None)


def _check_token(exchange: Exchange, sandbox: Sandbox) -> None:
    if not opens(exchange.headers.get(b"x-access-token", b""), sandbox):
        raise UnauthenticatedError("the X-Access-Token header is missing or wrong")


def _check_method(exchange: Exchange, *allowed: str) -> None:
    if exchange.method not in allowed:
        allow = (b"allow", ", ".join(allowed).encode())
        raise StatusError(405, f"{exchange.path} takes {' or '.join(allowed)}", [allow])
