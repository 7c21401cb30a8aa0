"""`Sandboxes` for a cluster: a create is placed, and other calls go to the sandbox's node."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from aenv_core.catalog import ownership, records
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.sandbox_reads import SandboxReads
from aenv_core.cluster.gateway.monitor import NodeMonitor
from aenv_core.cluster.gateway.placing import REFUSALS, Placer, placement_of
from aenv_core.cluster.gateway.remote import RemoteNode
from aenv_core.cluster.gateway.resolver import TemplateResolver
from aenv_core.cluster.gateway.router import SandboxRouter, UnreachableSandboxError
from aenv_core.cluster.gateway.templates import ClusterTemplates
from aenv_core.interfaces.platform import RunningSandbox, Sandboxes
from aenv_core.model.activity import Entry, Sample
from aenv_core.model.episode import Change, PhaseChange
from aenv_core.model.errors import (
    AenvError,
    InvalidRequestError,
    QuotaError,
    SandboxNotFoundError,
    UnsupportedError,
)
from aenv_core.model.group import MAX_MEMBERS, SidecarRequest, member_sizes, split_member_id
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress
from aenv_core.model.node import Placement
from aenv_core.model.recipe import FromImage
from aenv_core.model.record import Record
from aenv_core.model.sandbox import RequestKey, Resumption, Sandbox, SandboxRequest, Tier
from aenv_core.model.template import Build, SnapshotTerms
from aenv_core.sandboxes.log import log_of

P = ParamSpec("P")
T = TypeVar("T")


def _sized(default: Resources, request: SandboxRequest | SidecarRequest | Resumption) -> Resources:
    cpus, memory_mb = request.cpus or default.cpus, request.memory_mb or default.memory_mb
    return Resources(cpus, memory_mb, default.disk_mb)


@dataclass(eq=False)
class ClusterSandboxes(SandboxReads):
    _catalog: Catalog
    _monitor: NodeMonitor
    _placer: Placer
    _router: SandboxRouter
    _resolver: TemplateResolver
    _templates: ClusterTemplates
    _default_size: Resources

    def __post_init__(self) -> None:
        super().__init__(self._catalog)

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        async def start(node: RemoteNode) -> Sandbox:
            if request.group:
                await self._templates.bring_uploads(owner, request.group.uploads.values(), node)
            sandbox = await node.call(Sandboxes.create, owner, request)
            self._router.remember(sandbox)
            return sandbox

        if isinstance(request.template, FromImage):
            size = _sized(self._default_size, request)
            size = replace(size, disk_mb=request.disk_mb or size.disk_mb)
            return await self._placer.place_or_wait(owner, Placement(size, None, ""), start)
        resolved = await self._resolver.find(owner, request.template)
        request = replace(request, template=resolved.reference)
        sizes = [*member_sizes(_sized(resolved.resources, request), resolved.snapshot.group)]
        if group := request.group:
            sidecars = []
            for sidecar in group.sidecars[:MAX_MEMBERS]:  # the node refuses that many
                found = await self._resolver.find(owner, sidecar.template)
                await self._resolver.store(found)
                sidecars.append(replace(sidecar, template=found.reference))
                sizes.append(_sized(found.resources, sidecar))
            request = replace(request, group=replace(group, sidecars=tuple(sidecars)))
        placement = placement_of(resolved.snapshot, sizes)
        holder = self._monitor.nodes.get(resolved.only_on or "")
        if holder and self._placer.may_go_straight_to(holder, placement):
            try:
                async with holder.reserving(placement.resources):
                    return await start(holder)
            except QuotaError:
                raise
            except REFUSALS:
                pass
        await self._resolver.store(resolved)
        return await self._placer.place_or_wait(owner, placement, start, resolved.preferred)

    async def _on_its_node(
        self,
        method: Callable[Concatenate[Any, str, str, P], Awaitable[T]],
        owner: str,
        sandbox_id: str,
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        return await self._router.run_on_node(
            sandbox_id, owner, lambda node: node.call(method, owner, sandbox_id, *args, **kwargs)
        )

    async def get(self, owner: str, sandbox_id: str) -> Sandbox:
        try:
            return await self._on_its_node(Sandboxes.get, owner, sandbox_id)
        except UnreachableSandboxError as error:
            index = split_member_id(sandbox_id)[1]
            if index >= len(error.sandbox.sizes):
                raise SandboxNotFoundError(sandbox_id) from None
            return error.sandbox.member(index)

    async def kill(self, owner: str, sandbox_id: str) -> None:
        try:
            await self._on_its_node(Sandboxes.kill, owner, sandbox_id)
        except UnreachableSandboxError as error:
            if not await self._catalog.run(
                ownership.remove_unreachable, sandbox_id, owner, str(error)
            ):
                await self._on_its_node(Sandboxes.kill, owner, sandbox_id)

    async def resume(
        self, owner: str, sandbox_id: str, request: Resumption
    ) -> tuple[Sandbox, bool]:
        def needs(saved: Placement) -> Placement:
            cpu = saved.cpu if request.memory else None
            return replace(saved, resources=_sized(saved.resources, request), cpu=cpu)

        return await self._router.run_or_move(
            sandbox_id,
            owner,
            lambda node: node.call(Sandboxes.resume, owner, sandbox_id, request),
            needs,
        )

    async def fork(
        self,
        owner: str,
        sandbox_id: str,
        count: int,
        timeout_seconds: float,
        *,
        key: RequestKey | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Sequence[Sandbox | AenvError]:
        fork = owner, sandbox_id, count, timeout_seconds
        # An older node lacks this keyword.
        newer: dict[str, Any] = {} if labels is None else {"labels": labels}
        results = await self._on_its_node(Sandboxes.fork, *fork, key=key, **newer)
        for child in results:
            if isinstance(child, Sandbox):
                self._router.remember(child)
        return results

    async def rollback(self, owner: str, sandbox_id: str, snapshot: str) -> Sandbox:
        async def roll_back(node: RemoteNode) -> Sandbox:
            resolved = await self._resolver.find(owner, snapshot)
            if resolved.only_on != node.name:
                await self._resolver.store(resolved)
            return await node.call(Sandboxes.rollback, owner, sandbox_id, resolved.reference)

        return await self._router.run_or_move(sandbox_id, owner, roll_back)

    async def set_timeout(
        self, owner: str, sandbox_id: str, seconds: float, *, only_extend: bool = False
    ) -> Sandbox:
        method = Sandboxes.set_timeout
        return await self._on_its_node(method, owner, sandbox_id, seconds, only_extend=only_extend)

    async def set_retention(self, owner: str, sandbox_id: str, seconds: float | None) -> Sandbox:
        return await self._on_its_node(Sandboxes.set_retention, owner, sandbox_id, seconds)

    async def samples(self, owner: str, sandbox_id: str) -> Sequence[Sample]:
        try:
            return await self._on_its_node(Sandboxes.samples, owner, sandbox_id)
        except UnreachableSandboxError:  # an error would fail a request for several sandboxes
            return []

    async def log(self, owner: str, sandbox_id: str) -> Sequence[Entry]:
        try:
            return await self._on_its_node(Sandboxes.log, owner, sandbox_id)
        except SandboxNotFoundError:
            return log_of(await self.record(owner, sandbox_id))

    async def record(self, owner: str, sandbox_id: str) -> Record:
        """Asks the catalog first: a lost node that is back may still think the sandbox runs."""
        sandbox_id = split_member_id(sandbox_id)[0]
        try:
            if record := await self._catalog.run(records.find, sandbox_id, owner):
                return record
            return await self._on_its_node(Sandboxes.record, owner, sandbox_id)
        except InvalidRequestError:  # the id is malformed
            raise SandboxNotFoundError(sandbox_id) from None
        except UnreachableSandboxError as error:
            if placed := await self._router.locate(sandbox_id, owner):
                return ownership.unreachable_record(placed, str(error))
            raise error
        except SandboxNotFoundError:
            if record := await self._catalog.run(records.find, sandbox_id, owner):
                return record
            raise

    async def set_phase(self, owner: str, sandbox_id: str, change: PhaseChange) -> Record:
        return await self._on_its_node(Sandboxes.set_phase, owner, sandbox_id, change)

    async def changes(
        self, owner: str, sandbox_id: str, after: str, limit: int
    ) -> Sequence[Change]:
        return await self._on_its_node(Sandboxes.changes, owner, sandbox_id, after, limit)

    async def save_volumes(self, owner: str, sandbox_id: str) -> None:
        with suppress(SandboxNotFoundError):
            await self._on_its_node(Sandboxes.save_volumes, owner, sandbox_id)

    async def set_egress(self, owner: str, sandbox_id: str, egress: Egress) -> Sandbox:
        return await self._on_its_node(Sandboxes.set_egress, owner, sandbox_id, egress)

    async def pause(self, owner: str, sandbox_id: str, *, memory: bool = True) -> bool:
        return await self._on_its_node(Sandboxes.pause, owner, sandbox_id, memory=memory)

    async def ping(self, owner: str, sandbox_id: str) -> None:
        await self._on_its_node(Sandboxes.ping, owner, sandbox_id)

    async def wait_for_tier(self, owner: str, sandbox_id: str, tier: Tier) -> Sandbox:
        return await self._on_its_node(Sandboxes.wait_for_tier, owner, sandbox_id, tier)

    async def snapshot(
        self,
        owner: str,
        sandbox_id: str,
        name: str | None = None,
        *,
        memory: bool = True,
        key: RequestKey | None = None,
        terms: SnapshotTerms | None = None,
    ) -> Build:
        return await self._on_its_node(
            Sandboxes.snapshot, owner, sandbox_id, name, memory=memory, key=key, terms=terms
        )

    async def find(self, sandbox_id: str) -> Sandbox:
        return await self._router.run_on_node(
            sandbox_id, None, lambda node: node.call(Sandboxes.find, sandbox_id)
        )

    async def enter(self, sandbox_id: str, *, wake: bool = True) -> RunningSandbox:
        raise UnsupportedError("a gateway cannot enter a sandbox: claim it with a SandboxCall")
