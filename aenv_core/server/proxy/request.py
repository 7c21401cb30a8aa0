"""One request to a sandbox's port, and its reply."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

import h11
from starlette.types import Receive, Scope, Send

from aenv_core.host.tasks import race
from aenv_core.interfaces.frontend import PortTarget
from aenv_core.model.errors import AenvError, InvalidRequestError, PortClosedError
from aenv_core.server.proxy import headers
from aenv_core.server.proxy.reuse import ReusedConnections, WatchedSandbox
from aenv_core.server.proxy.upstream import Upstream

_CLOSE = b"connection", b"close"
_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")
# These log a whole connection in, which another client must not inherit.
_CONNECTION_LOGINS = (b"ntlm", b"negotiate")


class ProxiedSandbox(WatchedSandbox, Protocol):
    """The part of a sandbox's access that the proxy uses."""

    async def dial(self, port: int) -> socket.socket: ...


EnterSandbox = Callable[[str], Awaitable[ProxiedSandbox]]


class ProxiedRequest:
    """Passes one request to a port. An error is answered if the reply has not yet begun."""

    upstream: Upstream
    """The connection to the port. It exists while `pass_traffic` runs."""

    def __init__(
        self,
        enter: EnterSandbox,
        target: PortTarget,
        scope: Scope,
        receive: Receive,
        send: Send,
        reused: ReusedConnections | None = None,
    ) -> None:
        self._enter = enter
        self._target = target
        self._scope = scope
        self._receive = receive
        self._send = send
        self.is_replying = False
        self._writable = True
        self._reused = reused if reused and _is_repeatable(scope) else None
        self._asks_to_keep = False

    async def run(self, pass_traffic: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Send the request's head, then run `pass_traffic` until it returns or the sandbox ends."""
        try:
            await self._run(pass_traffic)
        except AenvError as error:
            # Otherwise the reply is left unfinished, and the server drops the connection.
            if not self.is_replying:
                scope = {**self._scope, "type": "http"}
                await self._target.refuse(error)(scope, self._receive, self._send)

    async def _run(self, pass_traffic: Callable[[], Coroutine[Any, Any, None]]) -> None:
        admit = self._target.admit
        scope = await admit(self._scope) if admit else self._scope
        request = self._request(scope, asks_to_keep=bool(self._reused))
        sandbox = await self._enter(self._target.sandbox_id)
        ended = asyncio.Event()

        async def fail_at_end() -> None:
            await ended.wait()
            assert sandbox.ending
            raise sandbox.ending

        async def connect_and_pass() -> None:
            if self._reused:
                return await self._pass_with_reuse(self._reused, sandbox, request, pass_traffic)
            with await sandbox.dial(self._target.port) as connection:
                self.upstream = Upstream(connection, self._target.port)
                await self.write(request)
                return await pass_traffic()

        stop_watching = sandbox.on_end(ended.set)
        try:
            await race(fail_at_end(), connect_and_pass())
        finally:
            stop_watching()

    async def _pass_with_reuse(
        self,
        reused: ReusedConnections,
        sandbox: ProxiedSandbox,
        request: h11.Request,
        pass_traffic: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        key = sandbox, self._target.port

        async def pass_over(upstream: Upstream, head: h11.Request) -> None:
            self.upstream, self._writable, self._asks_to_keep = upstream, True, head is request
            try:
                await self.write(head)
                await self.write(h11.EndOfMessage())
                await pass_traffic()
            finally:
                reused.release(key, upstream)

        if idle := reused.take(key):
            try:
                return await pass_over(idle, request)
            except PortClosedError:  # the server may have closed it as the request went out
                if self.is_replying:
                    raise
        upstream = Upstream(await sandbox.dial(self._target.port), self._target.port)
        # Behind the agent, nothing keeps delayed acknowledgements from slowing a reused connection.
        if upstream.is_direct and reused.wants_another(key):
            return await pass_over(upstream, request)
        fields = [*request.headers, _CLOSE]
        return await pass_over(
            upstream, h11.Request(method=request.method, target=request.target, headers=fields)
        )

    async def write(self, event: h11.Event) -> None:
        # A server may reply and close without reading all. If not, the next read fails.
        try:
            if self._writable:
                await self.upstream.write(event)
        except OSError:
            self._writable = False

    async def pass_request_body(self) -> None:
        """Pass on the request's body, then wait until the client has left."""
        while (message := await self._receive())["type"] == "http.request":
            if body := message.get("body"):
                await self.write(h11.Data(data=body))
            if not message.get("more_body"):
                if self.upstream.awaits_request_body:
                    await self.write(h11.EndOfMessage())
                break
        while message["type"] != "http.disconnect":
            message = await self._receive()

    async def pass_reply(self, head: h11.Response | None = None) -> None:
        reply = head or await self.upstream.read_head()
        drop = [b"content-length"] if reply.status_code in (204, 304) else []
        kept = headers.end_to_end(list(reply.headers), drop)
        if self._asks_to_keep and _ends_at_unannounced_close(reply, self._scope["method"]):
            self.upstream.end_requests()  # or the server might wait for one more, for ever
        self.is_replying = True
        await self._send(
            {"type": "http.response.start", "status": reply.status_code, "headers": kept}
        )
        while (body := await self.upstream.read_body()) is not None:
            await self._send({"type": "http.response.body", "body": body, "more_body": True})
        await self._send({"type": "http.response.body"})

    def _request(self, scope: Scope, *, asks_to_keep: bool) -> h11.Request:
        received = list(scope["headers"])
        # Our own server has answered `Expect`.
        kept = headers.end_to_end(received, [b"expect", *self._target.drop_headers])
        if not headers.has(kept, b"host"):
            kept.append((b"host", b"localhost:%d" % self._target.port))
        if scope["type"] == "websocket":
            kept += headers.UPGRADE
        elif not asks_to_keep:
            kept += [pair for pair in received if pair[0] == b"transfer-encoding"]
            kept.append(_CLOSE)
        query = scope["query_string"]
        path = scope["raw_path"] + (b"?" + query if query else b"")
        try:
            return h11.Request(method=scope["method"], target=path, headers=kept)
        except h11.LocalProtocolError as error:
            raise InvalidRequestError(f"the request cannot be passed on: {error}") from None


def _is_repeatable(scope: Scope) -> bool:
    """Only such a request may use an idle connection, which its server may close at any moment."""
    return scope["method"] in _SAFE_METHODS and not any(
        name == b"transfer-encoding"
        or (name == b"content-length" and value != b"0")
        or (name == b"authorization" and value.lower().startswith(_CONNECTION_LOGINS))
        for name, value in scope["headers"]
    )


def _ends_at_unannounced_close(
    reply: h11.Response | h11.InformationalResponse, method: str
) -> bool:
    """Whether the reply has no length, although its server means to keep the connection."""
    fields = dict(reply.headers)
    has_body = method != "HEAD" and reply.status_code not in (204, 304)
    has_end = b"content-length" in fields or b"transfer-encoding" in fields
    will_close = reply.http_version < b"1.1" or b"close" in fields.get(b"connection", b"").lower()
    return has_body and not has_end and not will_close
