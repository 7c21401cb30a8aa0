"""The life of a server's process: open everything, serve until a signal, close."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import uvloop

from aenv_core.server.http import HttpServer
from aenv_core.server.listener import url_of

logger = logging.getLogger(__name__)

_MAX_OPEN_FILES = 1 << 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

Opener = Callable[[AsyncExitStack], Awaitable[HttpServer]]


def raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def serve_until_signal(open_server: Opener, listener: socket.socket) -> None:
    uvloop.run(_open_and_serve(open_server, listener))


def serve_beside_main(open_server: Opener, listener: socket.socket) -> None:
    """For a worker other than the main one, whose server knows by itself when to stop."""

    async def open_and_serve() -> None:
        async with AsyncExitStack() as stack:
            server = await open_server(stack)
            _freeze_objects()
            await server.serve_until(listener, asyncio.Event())

    uvloop.run(open_and_serve())


def _freeze_objects() -> None:
    """What exists now lives as long as the process, so the collector may skip these objects."""
    gc.collect()
    gc.freeze()


async def _open_and_serve(open_server: Opener, listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    stop = asyncio.Event()
    starting: asyncio.Timeout | None = None

    def on_signal() -> None:
        # Only a start is interrupted, and only once, so that nothing cuts a clean-up short.
        if starting and not stop.is_set():
            starting.reschedule(loop.time())
        stop.set()

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, on_signal)
    async with AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(None) as starting:
                server = await open_server(stack)
        except TimeoutError:
            if stop.is_set():
                return
            raise
        finally:
            starting = None
        _freeze_objects()
        url = url_of(*listener.getsockname()[:2], tls=server.config.ssl is not None)
        logger.info("Serving on %s", url)
        await server.serve_until(listener, stop)
