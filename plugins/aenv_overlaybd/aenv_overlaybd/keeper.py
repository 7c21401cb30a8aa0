"""Finds the home's block server, or starts one."""

import asyncio
from collections.abc import Callable

from aenv_core.host.tasks import to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError
from aenv_overlaybd.link import Link
from aenv_overlaybd.places import Places
from aenv_overlaybd.process import start_server, stop_server
from aenv_overlaybd.settings import OverlaybdSettings
from aenv_overlaybd.wire import VERSION

Files = dict[str, tuple[str, bool]]
"""By id, each served file's path and whether it is in use."""


async def find_server(settings: OverlaybdSettings, host: Host) -> tuple[Link, Files]:
    """Raises OSError or AenvError."""
    link = await Link.connect(Places(host.home))
    try:
        reply = await link.call(
            "hello",
            version=VERSION,
            cache_bytes=settings.cache_mb << 20,
            min_free_bytes=settings.min_free_disk_mb << 20,
            read_seconds=settings.read_timeout_seconds,
            restart_seconds=settings.restart_timeout_seconds,
        )
    except BaseException:
        await link.aclose()
        raise
    return link, reply["files"]


async def replace_server(
    settings: OverlaybdSettings, host: Host, on_broken: Callable[[set[str]], None]
) -> Link:
    """`on_broken` gets the ids of the files that an earlier one served. Raises AenvError."""
    try:
        on_broken(await to_completion(asyncio.to_thread(stop_server, host)))
        await to_completion(asyncio.to_thread(start_server, host))
        return (await find_server(settings, host))[0]
    except (OSError, AenvError) as error:
        log = Places(host.home).log
        raise AenvError(f"the block server does not start: {error}; see {log}") from error
