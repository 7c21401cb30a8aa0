"""Requests to the server, for which the Python client has no method."""

import json
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Mapping,
)
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import httpx

from aenv_client import AsyncClient, wire
from aenv_client.environments.errors import NotSentError
from aenv_client.errors import (
    BY_STATUS,
    AenvError,
    RefusedError,
    UnavailableError,
    UnreachableError,
)
from aenv_core.host import framing
from aenv_core.host.retries import backoff, retry
from aenv_core.interfaces.provider import ServerAccess

T = TypeVar("T")
Content = bytes | AsyncIterable[bytes] | None

PATIENCE_SECONDS = 300
"""How long the server may be away."""
OUTAGES = (UnreachableError, UnavailableError)
"""The errors of a server that is away, or of a sandbox that is paused or gone."""

_STATUS_OF_CODE = {"invalid_argument": 400, "not_found": 404, "internal": 500, "unavailable": 503}


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat `call` while the server is away."""
    deadline: float | None = None

    def may_pass(error: Exception) -> bool:
        nonlocal deadline
        deadline = deadline or time.monotonic() + PATIENCE_SECONDS  # from the first failure
        return isinstance(error, OUTAGES) and time.monotonic() < deadline

    return await retry(call, backoff(0.05, 1), may_pass)


class Api(AsyncClient):
    @property
    def server(self) -> ServerAccess:
        return self._server

    async def call(
        self, method: str, path: str, body: wire.Json | None = None, key: str | None = None
    ) -> Any:
        """A REST call that is safe to repeat, or becomes so by its idempotency `key`."""
        content = None if body is None else wire.encode(wire.without_none(body))
        headers = {"Idempotency-Key": key} if key else {}
        return await patiently(lambda: self.exchange(method, path, headers, content))

    async def exchange(
        self, method: str, target: str, headers: Mapping[str, str], content: Content
    ) -> Any:
        async with self._open(method, target, headers, content, None) as reply:
            return wire.decode(self._server, await reply.aread())

    async def read(self, target: str, headers: Mapping[str, str]) -> bytes:
        async with self._open("GET", target, headers, None, None) as reply:
            return await reply.aread()

    async def frames(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        content: Content = None,
        silence_seconds: float | None = None,
    ) -> AsyncGenerator[bytes]:
        """The payloads of a Connect stream. An error in its last frame is raised."""
        async with self._open(method, target, headers, content, silence_seconds) as reply:
            buffer = bytearray()
            async for chunk in reply.aiter_bytes():
                buffer += chunk
                while len(buffer) >= framing.HEADER.size:
                    flags, size = framing.HEADER.unpack_from(buffer)
                    if len(buffer) < (end := framing.HEADER.size + size):
                        break
                    if flags == framing.END_OF_STREAM:
                        break  # the reply is read to its end, so that its connection is reused
                    yield bytes(buffer[framing.HEADER.size : end])
                    del buffer[:end]
        if not buffer or buffer[0] != framing.END_OF_STREAM:
            raise wire.lost_connection(self._server, "the answer is cut short")
        if error := json.loads(buffer[framing.HEADER.size :]).get("error"):
            status = _STATUS_OF_CODE.get(error["code"], 400)
            raise BY_STATUS.get(status, RefusedError)(error["message"], status, error["code"])

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        content: Content,
        silence_seconds: float | None,
    ) -> AsyncIterator[httpx.Response]:
        server = self._server
        timeout = httpx.Timeout(silence_seconds, connect=wire.CONNECT_SECONDS)
        try:
            async with self._http.stream(
                method, server.url + target, headers=headers, content=content, timeout=timeout
            ) as reply:
                if not reply.is_success:
                    raise _refusal(server, reply, await reply.aread())
                yield reply
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise NotSentError(str(wire.connect_failure(server, error))) from error
        except httpx.RequestError as error:
            raise wire.lost_connection(server, type(error).__name__) from error


def _refusal(server: ServerAccess, reply: httpx.Response, content: bytes) -> AenvError:
    error = wire.refusal(server, reply.status_code, reply.reason_phrase, content)
    # aenv's own 502 and 503 come before a call has done anything. A proxy's have no code.
    is_unsent = isinstance(error, UnavailableError) and error.code
    return NotSentError(str(error)) if is_unsent else error
