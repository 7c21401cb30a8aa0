"""The life of the server's process: check the host, open everything, serve, close."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from contextlib import AsyncExitStack

import uvloop

from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.node import open_node, probe_node
from aenv_core.plugins.backends import open_backends
from aenv_core.plugins.selection import Selection
from aenv_core.plugins.vmm_choice import VmmOffer, choose_vmm, first_failure, log_warnings
from aenv_core.server.credentials import ensure_api_key, ensure_signing_secret
from aenv_core.server.dispatch import Dispatcher
from aenv_core.server.http import HttpServer
from aenv_core.server.listener import url_of
from aenv_core.server.proxy import PortProxy
from aenv_core.settings.schema import Settings

logger = logging.getLogger(__name__)

_MAX_OPEN_FILES = 1 << 20
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_service(
    settings: Settings, host: Host, selection: Selection, listener: socket.socket
) -> None:
    """Returns after SIGTERM or SIGINT."""
    _raise_open_files_limit()
    findings = list(probe_node(settings, host))
    for offer in selection.besides_vmms:
        findings += offer.probe(host)
    if failure := first_failure(findings):
        raise SetupError(failure)
    vmm = choose_vmm(selection.vmms, host)
    log_warnings(findings)
    uvloop.run(_Service(settings, host, selection, vmm).run(listener))
    logger.info("Stopped. Sandboxes keep running; `aenv teardown` ends them")


class _Service:
    def __init__(self, settings: Settings, host: Host, selection: Selection, vmm: VmmOffer) -> None:
        self._settings = settings
        self._host = host
        self._selection = selection
        self._vmm = vmm
        self._api_key = ensure_api_key(settings, host.home)
        self._secret = ensure_signing_secret(host.home)

    async def run(self, listener: socket.socket) -> None:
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
                    server = await self._open(stack)
            except TimeoutError:
                if stop.is_set():
                    return
                raise
            finally:
                starting = None
            # What exists now lives as long as the process, so no collection need walk it again.
            gc.collect()
            gc.freeze()
            logger.info("Serving on %s", url_of(*listener.getsockname()[:2]))
            await server.serve_until(listener, stop)

    async def _open(self, stack: AsyncExitStack) -> HttpServer:
        enter = stack.enter_async_context
        backends = await enter(open_backends(self._selection, self._vmm, self._host))
        platform = await enter(
            open_node(self._settings, self._host, backends, self._secret, self._api_key)
        )
        frontends = [await enter(offer.open(platform)) for offer in self._selection.frontends]
        proxy = PortProxy(platform, self._host)
        dispatcher = Dispatcher(frontends, proxy.http)
        return HttpServer(dispatcher, proxy.websocket_protocol(dispatcher.port_target))


def _raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))
