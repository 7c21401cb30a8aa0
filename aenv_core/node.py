"""Puts the parts of one node together, as the `Platform` that frontends call."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass, field
from importlib.metadata import version

from aenv_core.catalog.database import Catalog
from aenv_core.catalog.sqlite import CATALOG_FILE, open_catalog
from aenv_core.clock import Clock
from aenv_core.host.tasks import Tasks, keep_repeating
from aenv_core.images.service import Images
from aenv_core.interfaces.admin import Nodes
from aenv_core.interfaces.provider import Host
from aenv_core.keyring import Keyring, sign
from aenv_core.machines.admission import Admission, HostUse
from aenv_core.machines.disk_guard import guard_disk
from aenv_core.machines.instances import Instances
from aenv_core.machines.pool import Pool
from aenv_core.machines.saver import Saver
from aenv_core.model.errors import NotFoundError, UnsupportedError
from aenv_core.model.keys import ADMIN
from aenv_core.model.node import NodeMode, NodeState, NodeStatus
from aenv_core.network.interface import Network
from aenv_core.network.service import open_network
from aenv_core.operations.history import CatalogHistory
from aenv_core.operations.metrics import NodeMetrics
from aenv_core.operations.webhook import Webhook
from aenv_core.packages.bodies import Bodies
from aenv_core.packages.recordings import RecordingService
from aenv_core.packages.secrets import SecretService
from aenv_core.packages.service import PackageService
from aenv_core.peers.calls import Peers
from aenv_core.plugins.backends import Backends
from aenv_core.restarts.handover import Restart
from aenv_core.sandboxes.events import EventPublisher
from aenv_core.sandboxes.lease import Lease
from aenv_core.sandboxes.lifecycle import SandboxLifecycle
from aenv_core.sandboxes.rows import SandboxRows
from aenv_core.sandboxes.service import SandboxService
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.collector import Collector
from aenv_core.snapshots.eviction import DiskBudget, Evictor
from aenv_core.snapshots.on_main import FilesForOthers, PublisherOnMain, SnapshotsOnMain
from aenv_core.snapshots.publisher import Publisher
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.volume import Volume
from aenv_core.templates.engine import BuildEngine
from aenv_core.templates.service import TemplateService
from aenv_core.templates.uploads import Uploads
from aenv_core.volumes.service import VolumeService

NODE = "local"
"""The name of a node that is in no cluster."""

# Worker threads mostly wait for the kernel, so a count by cores would queue starts behind stops.
_THREADS = 64
_VERSION = version("aenv-core")


@dataclass(frozen=True)
class NodeRegistration:
    """A node's name in a catalog, and its connections to that catalog."""

    name: str
    catalog: Catalog
    urgent_catalog: Catalog
    """For heartbeats and sandboxes' rows, which must not wait behind another node's lock."""
    lease: Lease


@dataclass(frozen=True)
class HostParts:
    """What a node uses of its host, besides the backends. `testing.fakes` has stand-ins."""

    network: Network
    images: Images
    volume: Volume
    memory: HostUse
    clock: Clock


@dataclass(frozen=True)
class _OnlyThisNode:
    """The `Nodes` of a node, which knows of no other."""

    node: "Node"

    async def list(self, owner: str) -> Sequence[NodeStatus]:
        self.node.keys.require_admin(owner)
        return [self.node.status()]

    async def get(self, owner: str, node_id: str) -> NodeStatus:
        (status,) = await self.list(owner)
        if status.report.id != node_id:
            raise NotFoundError(f"node {node_id[:80]!r} was not found")
        return status

    async def set_mode(self, owner: str, node_id: str, mode: NodeMode) -> NodeStatus:
        await self.get(owner, node_id)
        raise UnsupportedError("only a cluster's gateway cordons and drains nodes")

    async def remove(self, owner: str, node_id: str) -> None:
        await self.get(owner, node_id)
        raise UnsupportedError("only a cluster's gateway removes nodes")


@dataclass(frozen=True)
class Node:
    """The `Platform` of one node. `open_node` makes it."""

    sandboxes: SandboxService
    templates: TemplateService
    history: CatalogHistory
    metrics: NodeMetrics
    recordings: RecordingService
    secrets: SecretService
    keys: Keyring
    volumes: VolumeService
    snapshots: SnapshotService
    publisher: Publisher
    proxy_domains: Sequence[str]
    _secret: bytes = field(repr=False)

    @property
    def nodes(self) -> Nodes:
        return _OnlyThisNode(self)

    def status(self) -> NodeStatus:
        report, mode = self.sandboxes.report(), self.sandboxes.mode
        return NodeStatus(
            report,
            NodeState.READY if mode == NodeMode.ACTIVE else NodeState(mode),
            mode,
            address="",
            version=_VERSION,
            seen_at=self.sandboxes.clock.now(),
            paused=self.sandboxes.count() - report.sandboxes,
            builds=self.templates.count_builds(),
        )

    async def authenticate(self, api_key: str) -> str:
        return await self.keys.authenticate(api_key)

    def sign(self, message: str) -> str:
        return sign(self._secret, message)


@asynccontextmanager
async def _open_host_parts(
    settings: Settings, host: Host, backends: Backends, secret: bytes, packages: PackageService
) -> AsyncIterator[HostParts]:
    async with open_network(settings, host, sign(secret, "gate's authority"), packages) as network:
        private = settings.network.allowed_private_ranges
        served = backends.block_storage.image_format if backends.block_storage else None
        needs_trust = backends.vmm.capabilities.mounts_disks
        images = Images(
            settings.images, host, private, served, needs_trust=needs_trust, secret=secret
        )
        if host.worker.is_main:
            await images.clear_old_folders()
        volume = Volume(host.home, host.worker)
        await asyncio.to_thread(volume.open)
        yield HostParts(network, images, volume, HostUse(), Clock())


@asynccontextmanager
async def open_node(
    settings: Settings,
    host: Host,
    backends: Backends,
    secret: bytes,
    api_key: str,
    registration: NodeRegistration | None = None,
    restart: Restart | None = None,
    parts: HostParts | None = None,
    peers: Peers | None = None,
) -> AsyncIterator[Node]:
    """Take over what the last server left, and run the node until the block ends.

    Without `registration` the node is in no cluster, and opens the catalog in its home.
    Without `parts` the node uses the real host, which needs root.
    With several workers, each opens the node for its own sandboxes, and the main worker first.
    """
    # Two starts for each core may wait for blocks, whose fetches need threads too.
    threads = _THREADS + 2 * len(os.sched_getaffinity(0))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads, "aenv"))
    worker, peers = host.worker, peers or Peers()
    async with AsyncExitStack() as stack:
        if registration:
            reader = registration.catalog
        else:
            path = host.home / CATALOG_FILE
            own = await stack.enter_async_context(open_catalog(path, worker, erases=worker.is_main))
            reader = await stack.enter_async_context(open_catalog(path, erases=False))
            registration = NodeRegistration(NODE, own, own, Lease())
        name, catalog = registration.name, registration.catalog
        history, metrics = CatalogHistory(catalog, reader), NodeMetrics(peers)
        keys = await stack.enter_async_context(aclosing(Keyring(catalog, api_key, worker)))
        bodies, secrets = Bodies(catalog, backends.store), SecretService(catalog, secret)
        packages = PackageService(catalog, bodies, secrets, settings.packages)
        parts = parts or await stack.enter_async_context(
            _open_host_parts(settings, host, backends, secret, packages)
        )
        network, images, volume, clock = parts.network, parts.images, parts.volume, parts.clock
        snapshots, publisher = await _open_snapshots(registration, backends, parts, peers)
        stack.push_async_callback(snapshots.aclose)
        vmm = backends.vmm_name
        admission = Admission(
            settings.sandboxes, backends.scheduler, volume, parts.memory, name, vmm, worker
        )

        instances = Instances(settings, backends.vmm, vmm, network, snapshots, clock, peers)
        stack.push_async_callback(instances.aclose)
        pooled = {"max_total": math.ceil(settings.pool.max_total / worker.count)}
        pool = Pool(settings.pool.model_copy(update=pooled), instances, admission, clock)
        saver = Saver(snapshots, admission, instances.capabilities)
        engine = BuildEngine(
            catalog, snapshots, images, instances, admission, saver, settings.templates
        )
        uploads = Uploads(host.home / "uploads", settings.templates.max_upload_mb)
        templates = TemplateService(
            catalog, settings, name, snapshots, engine, pool, uploads, publisher, peers
        )
        stack.push_async_callback(templates.aclose)
        events = EventPublisher(metrics, backends.notify, clock)
        rows = SandboxRows(registration.urgent_catalog, registration.lease)
        lifecycle = SandboxLifecycle(rows, instances, admission, events, clock)
        sandboxes = SandboxService(
            settings,
            name,
            lifecycle,
            pool,
            saver,
            templates,
            publisher,
            packages,
            restart or Restart(),
        )
        stack.push_async_callback(sandboxes.aclose)
        volumes = VolumeService(
            catalog, secret, instances, admission, templates, sandboxes.volume_publisher
        )
        stack.callback(volumes.close)

        await sandboxes.recover()
        await templates.recover()
        background = Tasks()
        stack.push_async_callback(background.aclose)
        reserved_mb, interval = (
            settings.sandboxes.reserved_disk_mb,
            settings.snapshots.collect_seconds,
        )
        guard_disk(volume, reserved_mb, instances.live, background, peers)
        collector = Collector(catalog, snapshots, backends.store, name, interval, peers, reader)
        if isinstance(snapshots, SnapshotsOnMain):
            await snapshots.release_lost()
            background.spawn(collector.keep_waking_main())
        else:
            if not catalog.is_shared:  # in a cluster, a gateway has one node build the base
                await templates.ensure_base(ADMIN)
            background.spawn(collector.run())
            background.spawn(publisher.run(settings.snapshots.store_after_seconds))
            background.spawn(volumes.publisher.run())
            _begin_upkeep(settings, background, snapshots, packages, history)
        domains = settings.sandbox_proxy_domains
        recordings = RecordingService(catalog, bodies, settings, host.home)
        served = sandboxes, templates, history, metrics, recordings, packages.secrets, keys
        node = Node(*served, volumes, snapshots, publisher, domains, secret)
        if worker.is_main:
            _add_gauges(node)
        yield node


async def _open_snapshots(
    registration: NodeRegistration, backends: Backends, parts: HostParts, peers: Peers
) -> tuple[SnapshotService, Publisher]:
    places = registration.catalog, parts.volume, backends.store
    if not backends.block_storage:
        on_main = SnapshotsOnMain(*places, registration.name, peers)
        await on_main.connect()
        return on_main, PublisherOnMain(on_main, peers)
    open_map = parts.images.ready_made.open if parts.images.ready_made else None
    snapshots = SnapshotService(*places, backends.block_storage, registration.name, open_map)
    FilesForOthers(snapshots, publisher := Publisher(snapshots), peers)
    return snapshots, publisher


def _begin_upkeep(
    settings: Settings,
    background: Tasks,
    snapshots: SnapshotService,
    packages: PackageService,
    history: CatalogHistory,
) -> None:
    """Repeated work that only the main worker does."""
    catalog, interval = snapshots.catalog, settings.snapshots.collect_seconds
    background.spawn(keep_repeating(packages.collect, interval, "Cannot trim the package cache"))
    background.spawn(history.keep_pruning(settings.history))
    volume, budget = snapshots.volume, DiskBudget.of(settings, snapshots.volume.free_mb)
    evictor = Evictor(
        catalog, snapshots.store, volume.files, snapshots.uses, budget, snapshots.node
    )
    background.spawn(evictor.run(interval))
    if settings.webhook.url:
        background.spawn(Webhook(settings.webhook, catalog, history, snapshots.node).run())


def _add_gauges(node: Node) -> None:
    def by_state() -> dict[str, float]:
        status = node.status()
        return {"running": status.report.sandboxes, "paused": status.paused}

    gauge, report = node.metrics.gauge, node.sandboxes.report
    gauge("sandboxes", "Sandboxes on this node.", by_state, "state")
    gauge("builds", "Builds under way.", node.templates.count_builds)
    gauge("busy_cpus", "The host's CPUs in use.", lambda: report().busy_cpus)
    gauge("free_memory_bytes", "Above the reserve.", lambda: report().free_memory_mb << 20)
    gauge("free_disk_bytes", "Above the reserve.", lambda: report().free_disk_mb << 20)
