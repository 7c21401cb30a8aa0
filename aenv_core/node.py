"""Puts the parts of one node together, as the `Platform` that frontends call."""

import asyncio
import hashlib
import hmac
import os
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from aenv_core.catalog.database import open_catalog
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.tasks import Tasks
from aenv_core.images import open_images, probe_images, setup_images
from aenv_core.interfaces.platform import Platform
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import UnauthenticatedError
from aenv_core.model.node import Finding
from aenv_core.network import open_network, probe_network, setup_network, teardown_network
from aenv_core.plugins.backends import Backends
from aenv_core.sandboxes.admission import Admission
from aenv_core.sandboxes.capture import Capture
from aenv_core.sandboxes.disk_guard import guard_disk
from aenv_core.sandboxes.instances import Instances
from aenv_core.sandboxes.service import SandboxService
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.collector import Collector
from aenv_core.snapshots.eviction import Evictor
from aenv_core.snapshots.library import Library
from aenv_core.snapshots.publisher import Publisher
from aenv_core.snapshots.volume import Volume, probe_volume
from aenv_core.templates.service import TemplateService
from aenv_core.templates.uploads import Uploads
from aenv_core.templates.workshop import Workshop

OWNER = "admin"
"""Whom the home's key stands for."""
NODE = "local"
CATALOG_FILE = "catalog.db"

# These threads mostly wait for the kernel, so a count by cores would queue starts behind stops.
_THREADS = 64


@dataclass(frozen=True)
class Node:
    sandboxes: SandboxService
    templates: TemplateService
    proxy_domains: Sequence[str]
    _secret: bytes = field(repr=False)
    _api_key: bytes = field(repr=False)

    async def authenticate(self, api_key: str) -> str:
        if not hmac.compare_digest(api_key.encode(errors="replace"), self._api_key):
            raise UnauthenticatedError("the API key is wrong")
        return OWNER

    def sign(self, message: str) -> str:
        return hmac.new(self._secret, message.encode(errors="replace"), hashlib.sha256).hexdigest()


@asynccontextmanager
async def open_node(
    settings: Settings, host: Host, backends: Backends, secret: bytes, api_key: str
) -> AsyncIterator[Platform]:
    # Two starts for each core may wait for blocks, whose fetches need threads too.
    threads = _THREADS + 2 * len(os.sched_getaffinity(0))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(threads, "aenv"))
    async with AsyncExitStack() as stack:
        catalog = await stack.enter_async_context(open_catalog(host.home / CATALOG_FILE))
        network = await stack.enter_async_context(open_network(settings.network, host))
        images = await stack.enter_async_context(
            open_images(
                settings.images,
                host,
                settings.network.allowed_private_ranges,
                backends.block_storage.image_format,
                needs_trust=backends.vmm.capabilities.mounts_disks,
            )
        )
        volume = Volume(host.home)
        await asyncio.to_thread(volume.open)
        open_map = images.ready_made.open if images.ready_made else None
        library = Library(catalog, volume, backends.store, backends.block_storage, NODE, open_map)
        stack.push_async_callback(library.aclose)
        publisher = Publisher(catalog, library, backends.store, NODE)
        vmm = backends.vmm_name
        admission = Admission(settings.sandboxes, backends.scheduler, volume, NODE, vmm)

        instances = Instances(settings.sandboxes, backends.vmm, vmm, network, library)
        stack.push_async_callback(instances.aclose)
        parallel = settings.templates.max_parallel_builds
        capture = Capture(library, admission, instances.capabilities)
        workshop = Workshop(catalog, library, images, instances, admission, capture, parallel)
        uploads = Uploads(host.home / "uploads", settings.templates.max_upload_mb)
        templates = TemplateService(
            settings.templates,
            NODE,
            catalog,
            library,
            workshop,
            admission,
            uploads,
            publisher,
            settings.snapshots.wait_for == "store",
        )
        stack.push_async_callback(templates.aclose)
        sandboxes = SandboxService(
            settings,
            NODE,
            catalog,
            library,
            publisher,
            instances,
            admission,
            capture,
            templates,
            backends.notify,
        )
        templates.on_removed = sandboxes.drop_pooled
        stack.push_async_callback(sandboxes.aclose)

        await sandboxes.recover()
        await templates.recover()
        background = Tasks()
        stack.push_async_callback(background.aclose)
        interval = settings.snapshots.collect_seconds
        background.spawn(Collector(catalog, library, backends.store, NODE, interval).run())
        if (limit_mb := settings.snapshots.max_local_mb) is not None:
            evictor = Evictor(catalog, backends.store, volume.files, library.uses, limit_mb)
            background.spawn(evictor.run(interval))
        await templates.ensure_base(OWNER)
        background.spawn(publisher.run(settings.snapshots.store_after_seconds))
        reserved_mb = settings.sandboxes.reserved_disk_mb
        background.spawn(guard_disk(volume, reserved_mb, instances.live, background))
        yield Node(sandboxes, templates, settings.sandbox_proxy_domains, secret, api_key.encode())


def probe_node(settings: Settings, host: Host) -> list[Finding]:
    findings = [
        *probe_volume(host.home, settings.sandboxes.reserved_disk_mb),
        *probe_network(settings.network, host),
        *probe_images(settings.images, host),
    ]
    if not host.agent.is_file():
        cure = "reinstall aenv-core, on an x86_64 or aarch64 host"
        findings.append(Finding("failure", f"the agent {host.agent} is missing", cure))
    return findings


def setup_node(settings: Settings, host: Host, say: Callable[[str], None]) -> None:
    setup_network(settings.network, host, say)
    setup_images(settings.images, host, say)


def teardown_node(settings: Settings, host: Host) -> None:
    Cgroup.of_home(host.instance).remove()
    teardown_network(host)
    Volume(host.home).teardown()
