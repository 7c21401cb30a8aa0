"""A cluster's `Templates`. Reads go to the catalog, changes to any node, and builds are placed."""

import hashlib
import random
from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, TypeVar

from aenv_core.catalog.overviews import TemplateReads
from aenv_core.cluster.calls import NodeControl
from aenv_core.cluster.gateway.link import NotSentError
from aenv_core.cluster.gateway.monitor import NodeMonitor
from aenv_core.cluster.gateway.placing import Placer
from aenv_core.cluster.gateway.prefetching import nodes_for, prefetch_on_nodes
from aenv_core.cluster.gateway.remote import RemoteNode
from aenv_core.cluster.gateway.resolver import TemplateResolver
from aenv_core.host.retries import retry
from aenv_core.interfaces.platform import Templates
from aenv_core.model.errors import CapacityError, DiskFullError, NotFoundError, UnavailableError
from aenv_core.model.node import Placement
from aenv_core.model.recipe import Copy, FromDockerfile, FromTemplate, Recipe
from aenv_core.model.sandbox import RequestKey
from aenv_core.model.template import Build, Prefetch, Pull, PullRequest
from aenv_core.templates.labelled import find_or_pull

P = ParamSpec("P")
T = TypeVar("T")

_TRIES = 3


def _uploads_of(recipe: Recipe) -> set[str]:
    context = recipe.base.upload if isinstance(recipe.base, FromDockerfile) else None
    copied = {step.upload for step in recipe.steps if isinstance(step, Copy)}
    return copied | {context} if context else copied


@dataclass(eq=False)
class ClusterTemplates(TemplateReads):
    _monitor: NodeMonitor
    _placer: Placer
    _resolver: TemplateResolver

    async def _on_any_node(
        self, method: Callable[Concatenate[Any, P], Awaitable[T]], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls one of the largest nodes, since a node refuses a size that it cannot run."""

        async def ask() -> T:
            nodes = await self._monitor.available()
            node = max(nodes, key=lambda node: (node.traits.memory_mb, random.random()))
            return await node.call(method, *args, **kwargs)

        # A node that cannot be reached counts as down, so the next try takes another.
        return await retry(ask, [0] * (_TRIES - 1), lambda error: isinstance(error, NotSentError))

    async def add_tags(self, owner: str, reference: str, tags: Sequence[str]) -> Build:
        return await self._on_any_node(Templates.add_tags, owner, reference, tags)

    async def remove_tags(self, owner: str, template: str, tags: Sequence[str]) -> None:
        await self._on_any_node(Templates.remove_tags, owner, template, tags)

    async def delete(self, owner: str, template: str) -> None:
        await self._on_any_node(Templates.delete, owner, template)

    async def delete_snapshots(self, owner: str, labels: Mapping[str, str]) -> int:
        return await self._on_any_node(Templates.delete_snapshots, owner, labels)

    async def pull(self, owner: str, request: PullRequest, wait_seconds: float | None) -> Pull:
        """All gateways ask one node for an image, so that keys share its download too."""
        nodes = await self._monitor.available()
        fitting = [node for node in nodes if node.traits.memory_mb >= (request.memory_mb or 0)]
        *first, last = nodes_for(request.image, fitting or nodes)[:_TRIES]
        for node in first:
            with suppress(NotSentError, DiskFullError):
                return await node.call(Templates.pull, owner, request, wait_seconds)
        return await last.call(Templates.pull, owner, request, wait_seconds)

    async def find_or_pull(self, owner: str, name: str) -> str:
        return await find_or_pull(self._catalog, self.pull, owner, name)

    async def prefetch(self, owner: str, names: Sequence[str], copies: int) -> Sequence[Prefetch]:
        nodes = await self._monitor.available()
        return await prefetch_on_nodes(self._resolver, nodes, owner, names, copies)

    async def register_build(
        self,
        owner: str,
        name: str,
        tags: Sequence[str] = (),
        cpus: int | None = None,
        memory_mb: int | None = None,
        min_disk_mb: int = 0,
        *,
        key: RequestKey | None = None,
    ) -> Build:
        size = cpus, memory_mb, min_disk_mb
        return await self._on_any_node(Templates.register_build, owner, name, tags, *size, key=key)

    async def _upload_nodes(self, owner: str, upload: str) -> Sequence[RemoteNode]:
        """Where an upload belongs. All gateways agree, and a change of nodes hardly matters."""

        def weight(node: RemoteNode) -> bytes:
            return hashlib.sha256(ascii((node.name, owner, upload)).encode()).digest()

        await self._monitor.require_up()
        up = (node for node in self._monitor.nodes.values() if node.is_up)
        return sorted(up, key=weight)[:_TRIES]

    async def _node_with_upload(self, owner: str, upload: str) -> RemoteNode | None:
        for node in await self._upload_nodes(owner, upload):
            with suppress(UnavailableError):
                if await node.call(Templates.has_upload, owner, upload):
                    return node
        return None

    async def has_upload(self, owner: str, upload: str) -> bool:
        return await self._node_with_upload(owner, upload) is not None

    async def put_upload(self, owner: str, upload: str, tar: AsyncIterable[bytes]) -> None:
        first, *others = await self._upload_nodes(owner, upload)
        try:
            await first.call(Templates.put_upload, owner, upload, tar)
        except NotSentError:
            if not others:
                raise
            await others[0].call(Templates.put_upload, owner, upload, tar)

    async def bring_uploads(self, owner: str, uploads: Iterable[str], builder: RemoteNode) -> None:
        """Copy uploads to `builder`, which itself reports any that is missing."""
        for upload in uploads:
            if await builder.call(Templates.has_upload, owner, upload):
                continue
            if holder := await self._node_with_upload(owner, upload):
                async with aclosing(holder.read(NodeControl.read_upload, owner, upload)) as tar:
                    await builder.call(Templates.put_upload, owner, upload, tar)

    async def _builders(self, owner: str, build: Build, recipe: Recipe) -> Sequence[RemoteNode]:
        """The nodes to try: fewest builds first, and then in the scheduler's order."""
        earlier = (await self.overview(owner, build.template.id)).builds
        cached = next((each.snapshot_id for each in earlier if each.snapshot_id), "")
        placement = Placement(build.resources, None, cached)
        if isinstance(recipe.base, FromTemplate):
            with suppress(NotFoundError):  # the build itself will report this error
                resolved = await self._resolver.find(owner, recipe.base.reference)
                await self._resolver.store(resolved)
                placement = Placement(build.resources, resolved.snapshot.vmm, resolved.snapshot.id)
        # A build waits for its turn on a node, so a full cluster takes it too.
        nodes = [node for node in await self._monitor.available() if node.report.suits(placement)]
        if not (ranked := self._placer.rank(placement, nodes) or nodes):
            raise self._placer.shortage(placement)
        return sorted(ranked, key=lambda node: node.pulse.builds + node.builds_in_flight)[:_TRIES]

    async def start_build(self, owner: str, build_id: str, recipe: Recipe) -> Build:
        async def start_on(node: RemoteNode) -> Build:
            node.builds_in_flight += 1
            try:
                await self.bring_uploads(owner, _uploads_of(recipe), node)
                return await node.call(Templates.start_build, owner, build_id, recipe)
            finally:
                node.builds_in_flight -= 1

        build = await self.get_build(owner, build_id)
        *first, last = await self._builders(owner, build, recipe)
        for node in first:
            with suppress(CapacityError, DiskFullError, UnavailableError):
                return await start_on(node)
        return await start_on(last)
