"""A node's server: checks the host, then opens the node, its frontends and its membership."""

import logging
import socket
import ssl
from contextlib import AsyncExitStack, aclosing, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from starlette.types import Receive, Scope, Send

from aenv_core.host.bodies import Budget
from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.platform import Platform
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.node import Node, NodeRegistration, open_node
from aenv_core.node_admin import probe_node
from aenv_core.plugins.backends import Backends, open_backends
from aenv_core.plugins.selection import PluginSelection
from aenv_core.plugins.vmm_choice import VmmOffer, choose_vmm, first_failure, log_warnings
from aenv_core.restarts.keeper import KeptSockets, SocketKeeper
from aenv_core.server.bodies import BodyLimits
from aenv_core.server.credentials import ensure_api_key, ensure_signing_secret
from aenv_core.server.dispatch import Dispatcher, MetricsPage
from aenv_core.server.http import HttpServer
from aenv_core.server.listener import listen_on
from aenv_core.server.node_server import NodeServer
from aenv_core.server.process import raise_open_files_limit, serve_beside_main, serve_until_signal
from aenv_core.server.proxy.port_proxy import PortProxy
from aenv_core.server.relay import prepare_relays_cgroup, spawn_relay
from aenv_core.settings.schema import Settings
from aenv_core.workers.cutting import cuttable
from aenv_core.workers.forwarding import CLIENTS, Forwarder
from aenv_core.workers.life import WorkerLife, as_main_worker, count_workers
from aenv_core.workers.owned_requests import OwnedApp, OwnedRequest
from aenv_core.workers.routing import RoutedPlatform, SandboxRouter

_MIN_WAIT_SECONDS = 10

logger = logging.getLogger(__name__)


def run_service(
    settings: Settings,
    host: Host,
    selection: PluginSelection,
    listener: socket.socket,
    keeper: SocketKeeper,
    kept: KeptSockets,
    tls: ssl.SSLContext | None,
) -> None:
    """Returns after SIGTERM or SIGINT."""
    raise_open_files_limit()
    findings = list(probe_node(settings, host))
    for offer in selection.besides_vmms:
        findings += offer.probe(host)
    if failure := first_failure(findings):
        raise SetupError(failure)
    vmm = choose_vmm(selection.vmms, host)
    log_warnings(findings)
    count, cluster = count_workers(settings, vmm), settings.cluster
    api_key = ensure_api_key(settings, host.home)
    wait_seconds = max(settings.restart_seconds, _MIN_WAIT_SECONDS)
    listener.setblocking(False)  # before the fork: the flag is shared, and each `dup` sets it anew
    listening = listen_on(cluster.listen, "cluster.listen") if cluster.catalog_url else None
    with listening or nullcontext():
        service = partial(_Service, settings, selection, vmm, tls, listening, api_key)

        def run_other(life: WorkerLife) -> None:
            serve_beside_main(service(life).open, listener)

        with as_main_worker(count, host, keeper, kept, wait_seconds, run_other) as life:
            serve_until_signal(service(life).open, listener)
    if settings.sandboxes.on_stop == "keep":
        logger.info("Stopped. Sandboxes keep running; `aenv teardown` ends them")
    else:
        logger.info("Stopped")


@dataclass(frozen=True)
class _Service:
    """What one worker runs."""

    settings: Settings
    selection: PluginSelection
    vmm: VmmOffer
    tls: ssl.SSLContext | None
    cluster_listener: socket.socket | None
    api_key: str = field(repr=False)
    life: WorkerLife
    budget: Budget = field(default_factory=Budget)

    async def open(self, stack: AsyncExitStack) -> HttpServer:
        enter, host = stack.enter_async_context, self.life.host
        await self.life.wait_for_main()
        backends = await enter(open_backends(self.selection, self.vmm, host))
        if self.cluster_listener:
            server = await self._open_in_cluster(stack, backends, self.cluster_listener)
        else:
            secret = ensure_signing_secret(host.home)
            node, forwarder, server = await self._open_node(stack, backends, secret)
            stack.push_async_callback(self._save_sandboxes, node)
            await enter(self.life.answering(forwarder.router))
        stack.push_async_callback(self.life.finish_serving)
        return server

    async def _open_node(
        self,
        stack: AsyncExitStack,
        backends: Backends,
        secret: bytes,
        registration: NodeRegistration | None = None,
    ) -> tuple[Node, Forwarder, NodeServer]:
        enter, settings = stack.enter_async_context, self.settings
        host, peers, handover = self.life.host, self.life.peers, self.life.handover
        await enter(aclosing(peers))
        opened = settings, host, backends, secret, self.api_key, registration, handover.restart
        node = await enter(open_node(*opened, peers=peers))
        stack.push_async_callback(peers.stop_answering)
        router = SandboxRouter(node, peers, await enter(aclosing(Tasks())))
        forwarder = Forwarder(peers, router, has_ledger=not (self.tls or self.cluster_listener))
        platform = cast(Platform, RoutedPlatform(node, router.sandboxes))
        frontends = [await enter(offer.open(platform)) for offer in self.selection.frontends]
        relay = partial(spawn_relay, host, own_cgroup=True)
        proxy = PortProxy(partial(forwarder.enter, node.sandboxes.enter), relay)
        metrics = MetricsPage(node.metrics, node.keys if settings.metrics_need_key else None)
        elsewhere = forwarder.app_elsewhere if host.worker.count > 1 else None
        dispatcher = Dispatcher(frontends, proxy.http, metrics, elsewhere)
        ws = proxy.websocket_protocol(
            lambda scope: forwarder.unchecked(dispatcher.port_target(scope))
        )
        app, wait_seconds = BodyLimits(dispatcher, self.budget), settings.restart_seconds
        entry = cuttable(app) if elsewhere else app
        server = NodeServer(entry, ws, self.tls, handover, node.sandboxes, wait_seconds, forwarder)

        async def serve_owned(sandbox_id: str, scope: Scope, receive: Receive, send: Send) -> None:
            await app(scope, receive, send)

        self._offer(CLIENTS, serve_owned, router)
        peers.on_raw = server.serve_passed
        return node, forwarder, server

    def _offer(self, name: str, app: OwnedApp, router: SandboxRouter) -> None:
        answer = partial(OwnedRequest, app, self.life.handover.ledger, router.note_lost_call)
        self.life.peers.offer_exchange(name, answer)

    async def _save_sandboxes(self, node: Node) -> None:
        """All workers save at once, and need the main one for it."""
        await self.life.begin_closing()
        if await node.sandboxes.must_save_at_stop():
            await node.sandboxes.save_at_stop()
        await self.life.outlast_others()

    async def _open_in_cluster(
        self, stack: AsyncExitStack, backends: Backends, listener: socket.socket
    ) -> HttpServer:
        # Imported late, since a single node would start slower for them.
        from aenv_core.cluster.member.heartbeat import Heartbeat, follow_heartbeat
        from aenv_core.cluster.member.joining import join, join_beside_main
        from aenv_core.cluster.member.listener import NodeListener
        from aenv_core.cluster.member.rpc_server import GATEWAYS, RpcServer
        from aenv_core.cluster.trust import member_credentials, signing_secret
        from aenv_core.cluster.tunnels.encryptor import Encryptor

        enter, host, peers = stack.enter_async_context, self.life.host, self.life.peers
        settings, cluster, membership = self.settings, self.settings.cluster, None
        if host.worker.is_main:
            membership = await enter(join(cluster, host, backends.store, listener))
        registration = (
            membership.registration if membership else await enter(join_beside_main(cluster, host))
        )
        secret = signing_secret(cluster)
        node, forwarder, server = await self._open_node(stack, backends, secret, registration)
        own_pulse = follow_heartbeat(cluster, node, peers)
        heartbeat = Heartbeat(cluster, membership, node, peers) if membership else None
        pulse = heartbeat.pulse if heartbeat else own_pulse
        rpc_server = RpcServer(registration.name, node, forwarder, pulse, server.app, self.budget)
        self._offer(GATEWAYS, rpc_server.serve_owned, forwarder.router)

        @stack.push_async_callback  # so that it runs once the listener has closed
        async def save_sandboxes() -> None:
            is_saving = await node.sandboxes.must_save_at_stop()
            async with heartbeat.still_reporting() if heartbeat and is_saving else nullcontext():
                await self._save_sandboxes(node)

        await enter(self.life.answering(forwarder.router))
        credentials, cgroup = member_credentials(cluster), partial(prepare_relays_cgroup, host)
        encryptor = Encryptor(credentials, server_side=True, prepare_cgroup=cgroup)
        tls = credentials.context(server_side=True)
        await enter(NodeListener(tls, encryptor, rpc_server, server.websocket).serving(listener))
        stack.push_async_callback(self.life.begin_closing)
        if heartbeat and membership:
            await enter(heartbeat.running(drains_at_end=settings.sandboxes.on_stop == "drain"))
            address = membership.traits.address
            logger.info("Joined the cluster as %s, at %s", registration.name, address)
        return server
