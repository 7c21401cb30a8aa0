"""The client for asyncio, on httpx."""

import socket
from typing import Self

import httpx

from aenv_client import wire
from aenv_client.calls import Calls
from aenv_client.errors import InvalidRequestError
from aenv_core.cli.access import find_server


class AsyncClient(Calls):
    """`Client` for asyncio, with the same arguments. The tasks of one event loop may share it."""

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, timeout: float = 60
    ) -> None:
        super().__init__(wire.checked_timeout(timeout))
        self._server = find_server(url, api_key)
        # With a transport of our own, httpx uses no proxy.
        transport = httpx.AsyncHTTPTransport(
            verify=wire.tls_context(self._server),
            # No limit on connections, or calls that wait for a tier would hold up all others.
            limits=httpx.Limits(max_keepalive_connections=20, keepalive_expiry=wire.REUSE_SECONDS),
            socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)],
        )
        self._http = httpx.AsyncClient(transport=transport, headers=wire.api_headers(self._server))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _send(
        self, method: str, target: str, body: wire.Json | None, seconds: float | None
    ) -> wire.Reply:
        server = self._server
        try:
            reply = await self._http.request(
                method,
                server.url + target,
                content=None if body is None else wire.encode(body),
                timeout=httpx.Timeout(
                    seconds, connect=min(wire.CONNECT_SECONDS, self._read_seconds)
                ),
            )
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise wire.connect_failure(server, _first_cause(error)) from error
        except httpx.RequestError as error:
            raise wire.lost_connection(server, type(error).__name__) from error
        except httpx.InvalidURL as error:
            raise InvalidRequestError(f"an argument does not fit in a URL: {error}") from error
        if reply.status_code == 401:
            raise wire.key_refusal(server)
        if not reply.is_success:
            raise wire.refusal(server, reply.status_code, reply.reason_phrase, reply.content)
        next_token = reply.headers.get(wire.NEXT_TOKEN_HEADER)
        return wire.Reply(wire.decode(server, reply.content), next_token)


def _first_cause(error: BaseException) -> BaseException:
    """The system's own error, which httpx has wrapped several times."""
    while not isinstance(error, OSError) and (cause := error.__cause__ or error.__context__):
        error = cause
    return error
