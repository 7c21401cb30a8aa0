"""Puts the parts of a gateway together."""

from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from aenv_core.cluster.catalogs import open_cluster_catalog, patience_seconds
from aenv_core.cluster.gateway.monitor import NodeMonitor
from aenv_core.cluster.gateway.nodes import ClusterNodes
from aenv_core.cluster.gateway.placing import Placer
from aenv_core.cluster.gateway.recordings import ClusterRecordings
from aenv_core.cluster.gateway.resolver import TemplateResolver
from aenv_core.cluster.gateway.router import SandboxRouter
from aenv_core.cluster.gateway.sandboxes import ClusterSandboxes
from aenv_core.cluster.gateway.templates import ClusterTemplates
from aenv_core.cluster.gateway.traffic import TrafficForwarder
from aenv_core.cluster.gateway.volumes import ClusterVolumes
from aenv_core.cluster.trust import member_credentials, signing_secret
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
from aenv_core.packages.secrets import SecretService
from aenv_core.settings.schema import Settings
from aenv_core.waiting import WaitingRoom

_CONNECTIONS = 4


@dataclass(frozen=True)
class Gateway:
    """The `Platform` that a gateway's frontends call."""

    sandboxes: ClusterSandboxes
    templates: ClusterTemplates
    history: CatalogHistory
    metrics: Metrics
    recordings: ClusterRecordings
    secrets: SecretService
    volumes: ClusterVolumes
    keys: Keyring
    nodes: ClusterNodes
    traffic: TrafficForwarder
    proxy_domains: Sequence[str]
    _secret: bytes = field(repr=False)

    async def authenticate(self, api_key: str) -> str:
        return await self.keys.authenticate(api_key)

    def sign(self, message: str) -> str:
        return sign(self._secret, message)


def _by_status(monitor: NodeMonitor) -> dict[str, float]:
    counts = Counter(node.status().state for node in monitor.nodes.values())
    return {state: counts[state] for state in NodeState}


@asynccontextmanager
async def open_gateway(settings: Settings, scheduler: Scheduler) -> AsyncIterator[Gateway]:
    assert settings.api_key
    cluster, defaults = settings.cluster, settings.sandboxes
    interval = cluster.heartbeat_seconds
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        catalog = await enter(open_cluster_catalog(cluster, _CONNECTIONS))
        # The monitor has its own connection, so that a burst of requests makes no node look late.
        monitor_catalog = await enter(open_cluster_catalog(cluster))
        credentials = member_credentials(cluster)
        tls = credentials.context(server_side=False)
        monitor = await enter(aclosing(NodeMonitor(monitor_catalog, tls, interval)))
        keys = await enter(aclosing(Keyring(catalog, settings.api_key.get_secret_value())))
        waiting = WaitingRoom(defaults.queue_seconds, defaults.queue_length)
        placer, resolver = Placer(monitor, scheduler, waiting), TemplateResolver(catalog, monitor)
        router = SandboxRouter(catalog, monitor, placer, patience_seconds(cluster))
        await monitor.poll()
        encryptor = Encryptor(credentials, server_side=False)
        stack.callback(encryptor.close)
        background = await enter(aclosing(Tasks()))
        background.spawn(encryptor.start_early())
        background.spawn(monitor.keep_polling())
        background.spawn(router.keep_assigning(interval))
        background.spawn(resolver.provide_base(interval))
        # One connection for searches, so that they hold up no create.
        history = CatalogHistory(catalog, await enter(open_cluster_catalog(cluster)))
        if settings.webhook.url:
            background.spawn(Webhook(settings.webhook, catalog, history, new_id()).run())
        metrics = Metrics()
        metrics.gauge("queued_starts", "Starts that wait for room.", waiting.__len__)
        metrics.gauge("nodes", "The cluster's nodes.", partial(_by_status, monitor), "status")
        size = Resources(defaults.cpus, defaults.memory_mb, defaults.disk_mb)
        templates = ClusterTemplates(catalog, monitor, placer, resolver)
        yield Gateway(
            ClusterSandboxes(catalog, monitor, placer, router, resolver, templates, size),
            templates,
            history,
            metrics,
            ClusterRecordings(catalog, monitor),
            SecretService(catalog, signing_secret(cluster)),
            ClusterVolumes(catalog, signing_secret(cluster), monitor),
            keys,
            ClusterNodes(catalog, monitor, keys),
            TrafficForwarder(router, encryptor),
            settings.sandbox_proxy_domains,
            signing_secret(cluster),
        )
