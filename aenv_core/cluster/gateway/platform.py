"""Puts the parts of a gateway together."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from aenv_core.cluster.catalogs import open_cluster_catalog, patience_seconds
from aenv_core.cluster.gateway.fleet import Fleet
from aenv_core.cluster.gateway.nodes import ClusterNodes
from aenv_core.cluster.gateway.origins import Origins
from aenv_core.cluster.gateway.placing import Placer
from aenv_core.cluster.gateway.routes import Routes
from aenv_core.cluster.gateway.sandboxes import ClusterSandboxes
from aenv_core.cluster.gateway.templates import ClusterTemplates
from aenv_core.cluster.gateway.traffic import Traffic
from aenv_core.cluster.trust import member_credentials, mutual_tls, signing_secret
from aenv_core.cluster.tunnels.encryptor import Encryptor
from aenv_core.host.tasks import Tasks
from aenv_core.ids import new_id
from aenv_core.interfaces.scheduler import Scheduler
from aenv_core.keyring import Keyring, sign
from aenv_core.model.machine import Resources
from aenv_core.model.node import NodeState
from aenv_core.operations.history import CatalogHistory
from aenv_core.operations.metrics import Metrics
from aenv_core.operations.webhook import Webhook
from aenv_core.settings.schema import Settings
from aenv_core.waiting import WaitingRoom

_CONNECTIONS = 4


@dataclass(frozen=True)
class Gateway:
    sandboxes: ClusterSandboxes
    templates: ClusterTemplates
    history: CatalogHistory
    metrics: Metrics
    keys: Keyring
    nodes: ClusterNodes
    traffic: Traffic
    proxy_domains: Sequence[str]
    _secret: bytes = field(repr=False)

    async def authenticate(self, api_key: str) -> str:
        return await self.keys.authenticate(api_key)

    def sign(self, message: str) -> str:
        return sign(self._secret, message)


def _by_status(fleet: Fleet) -> dict[str, float]:
    counts = Counter(node.status().state for node in fleet.nodes.values())
    return {state: counts[state] for state in NodeState}


@asynccontextmanager
async def open_gateway(settings: Settings, scheduler: Scheduler) -> AsyncIterator[Gateway]:
    assert settings.api_key
    cluster, usual = settings.cluster, settings.sandboxes
    interval = cluster.heartbeat_seconds
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        catalog = await enter(open_cluster_catalog(cluster, _CONNECTIONS))
        # A connection of its own, so that a burst of requests makes no node look late.
        watch = await enter(open_cluster_catalog(cluster))
        fleet = await enter(
            aclosing(Fleet(watch, mutual_tls(cluster, server_side=False), interval))
        )
        keys = await enter(aclosing(Keyring(catalog, settings.api_key.get_secret_value())))
        waiting = WaitingRoom(usual.queue_seconds, usual.queue_length)
        placer, origins = Placer(fleet, scheduler, waiting), Origins(catalog, fleet)
        routes = Routes(catalog, fleet, placer, patience_seconds(cluster))
        await fleet.poll()
        encryptor = Encryptor(member_credentials(cluster), server_side=False)
        stack.callback(encryptor.close)
        background = await enter(aclosing(Tasks()))
        background.spawn(encryptor.start_early())
        background.spawn(fleet.keep_polling())
        background.spawn(routes.keep_settling(interval))
        background.spawn(origins.provide_base(interval))
        # One connection for searches, so that they hold up no create.
        history = CatalogHistory(catalog, await enter(open_cluster_catalog(cluster)))
        if settings.webhook.url:
            background.spawn(Webhook(settings.webhook, catalog, history, new_id()).run())
        metrics = Metrics()
        metrics.gauge("queued_starts", "Starts that wait for room.", waiting.__len__)
        metrics.gauge("nodes", "The cluster's nodes.", partial(_by_status, fleet), "status")
        size = Resources(usual.cpus, usual.memory_mb, usual.disk_mb)
        yield Gateway(
            ClusterSandboxes(catalog, fleet, placer, routes, origins, size),
            ClusterTemplates(catalog, fleet, placer, origins),
            history,
            metrics,
            keys,
            ClusterNodes(catalog, fleet, keys),
            Traffic(routes, encryptor),
            settings.sandbox_proxy_domains,
            signing_secret(cluster),
        )
