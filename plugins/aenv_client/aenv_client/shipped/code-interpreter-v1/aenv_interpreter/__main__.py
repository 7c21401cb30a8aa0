"""Starts Python's kernel, and then listens: an open port tells the build to save the memory."""

import asyncio
import gc
import os
import sys

from aiohttp import web

from aenv_interpreter.api import MAX_HEADER_BYTES, make_app
from aenv_interpreter.contexts import Contexts

PORT = 49999


def adopt_variables(listing: bytes) -> None:
    """Take the output of `env -0` as the environment that kernels inherit, but stay root."""
    os.environb.clear()
    for entry in filter(None, listing.split(b"\0")):
        name, _, value = entry.partition(b"=")
        os.environb[name] = value
    os.environ.update(HOME="/root", USER="root", LOGNAME="root")


async def serve() -> None:
    contexts = Contexts()
    await contexts.default("python").warm_up()
    runner = web.AppRunner(
        make_app(contexts),
        access_log=None,
        handler_cancellation=True,
        max_field_size=MAX_HEADER_BYTES,
    )
    await runner.setup()
    gc.freeze()  # or a collection would copy the pages that clones share
    await web.TCPSite(runner, "0.0.0.0", PORT).start()
    await asyncio.Event().wait()


if __name__ == "__main__":
    adopt_variables(sys.stdin.buffer.read())
    asyncio.run(serve())
