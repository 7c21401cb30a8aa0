"""Runs uvicorn on a listening socket, and stops it without waiting for streams to end."""

import asyncio
import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import uvicorn
from starlette.types import ASGIApp

from aenv_core.server.listener import BACKLOG

# Longer than clients keep an idle connection, so that none sends on one just as it is closed.
_KEEP_ALIVE_SECONDS = 3600
_GRACE_SECONDS = 1.0


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, ws: type[asyncio.Protocol] | Literal["none"]) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                interface="asgi3",
                http="httptools",
                ws=ws,
                lifespan="off",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                workers=1,
            )
        )

    async def serve_until(self, listener: socket.socket, stop: asyncio.Event) -> None:
        self._stop = stop
        await self.serve([listener])

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._stop.is_set()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are the caller's, who has more to close than this server."""
        yield

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_GRACE_SECONDS)
        # Dropped, not ended, so that no client takes half a stream for the whole.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        log = logging.getLogger("uvicorn.error")
        log.addFilter(_is_no_cancellation)
        try:
            requests = list(self.server_state.tasks)
            for request in requests:
                request.cancel()
            await asyncio.gather(*requests, return_exceptions=True)
        finally:
            log.removeFilter(_is_no_cancellation)


def _is_no_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], asyncio.CancelledError))
