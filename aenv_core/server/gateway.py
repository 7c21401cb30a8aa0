"""A gateway's server: the frontends over a cluster, with sandboxes' traffic passed on whole."""

import logging
import socket
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from starlette.types import Scope

from aenv_core.cluster.gateway.platform import open_gateway
from aenv_core.host.bodies import Budget
from aenv_core.interfaces.frontend import PortTarget
from aenv_core.interfaces.provider import Host
from aenv_core.plugins.selection import GatewaySelection
from aenv_core.server.bodies import BodyLimits
from aenv_core.server.dispatch import Dispatcher, MetricsPage
from aenv_core.server.http import HttpServer
from aenv_core.server.process import raise_open_files_limit, serve_until_signal
from aenv_core.server.proxy.port_proxy import PortProxy
from aenv_core.server.relay import spawn_relay
from aenv_core.server.tls import gateway_context
from aenv_core.settings.schema import Settings

logger = logging.getLogger(__name__)


def run_gateway(
    settings: Settings, host: Host, selection: GatewaySelection, listener: socket.socket
) -> None:
    """Returns after SIGTERM or SIGINT."""
    tls = gateway_context(settings)

    async def open_server(stack: AsyncExitStack) -> HttpServer:
        enter = stack.enter_async_context
        gateway = await enter(open_gateway(settings, await enter(selection.scheduler.open(host))))
        frontends = [await enter(offer.open(gateway)) for offer in selection.frontends]
        metrics = MetricsPage(gateway.metrics, gateway.keys if settings.metrics_need_key else None)
        dispatcher = Dispatcher(frontends, gateway.traffic.pass_on, metrics)

        def unchecked_target(scope: Scope) -> PortTarget | None:
            """The node checks the request, and takes out what the sandbox must not see."""
            target = dispatcher.port_target(scope)
            return target and replace(target, drop_headers=(), admit=None)

        proxy = PortProxy(gateway.traffic.tunnel, partial(spawn_relay, host, own_cgroup=False))
        websocket = proxy.websocket_protocol(unchecked_target)
        app = BodyLimits(dispatcher, Budget())
        traffic, grace = gateway.traffic, settings.cluster.grace_seconds
        return HttpServer(app, websocket, tls, grace, before_cutting=traffic.prepare_to_stop)

    raise_open_files_limit()
    serve_until_signal(open_server, listener)
    logger.info("Stopped")
