"""Cuts a client's connection when a worker is lost in the middle of its call, as a restart would.

An error would not do: clients take a 503 to mean that nothing was done, and repeat the call.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_core.restarts import tcp

how_to_cut: ContextVar[Callable[[], None]] = ContextVar("how_to_cut", default=lambda: None)


async def cut_client() -> None:
    how_to_cut.get()()
    await asyncio.sleep(0)  # so that the HTTP server knows, and sends no error in the reply's place


def _reset(transport: asyncio.Transport) -> None:
    if not transport.is_closing():
        with suppress(OSError):
            tcp.end_by_reset(transport.get_extra_info("socket"))
        transport.abort()


def cuttable(app: ASGIApp) -> ASGIApp:
    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        if transport := scope.get("state", {}).get("transport"):
            how_to_cut.set(partial(_reset, transport))
        await app(scope, receive, send)

    return serve
