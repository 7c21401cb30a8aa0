"""Chooses the node for a new sandbox: the scheduler's best, or the next if that node refuses."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from aenv_core.cluster.gateway.monitor import NodeMonitor
from aenv_core.cluster.gateway.remote import RemoteNode
from aenv_core.cluster.wire import WireError
from aenv_core.interfaces.scheduler import Scheduler
from aenv_core.model.errors import (
    AenvError,
    CapacityError,
    DiskFullError,
    InvalidRequestError,
    QuotaError,
    UnsupportedError,
)
from aenv_core.model.machine import Resources
from aenv_core.model.node import Placement
from aenv_core.model.snapshot import Snapshot
from aenv_core.waiting import WaitingRoom

T = TypeVar("T")

REFUSALS = (CapacityError, DiskFullError, UnsupportedError, WireError)
"""The errors after which another node is worth trying. A QuotaError is not among them."""

_MAX_TRIES = 8
_RETRY_SECONDS = 0.25
_SHORTLIST = 12
_HOLDERS = 4
_SHORTLIST_USES = 128
# A node that has fetched a template ahead takes its sandboxes, unless it is far fuller.
_UNEVEN_SHARE, _UNEVEN_COUNT = 1.25, 32


def placement_of(snapshot: Snapshot, sizes: Sequence[Resources]) -> Placement:
    """A group is placed by its largest member, since nodes overcommit. Its node admits it whole."""
    cpu = None if snapshot.is_warm_template else snapshot.cpu
    return Placement(max(sizes, key=lambda size: size.memory_mb), snapshot.vmm, snapshot.id, cpu)


@dataclass
class _Shortlist:
    nodes: Sequence[RemoteNode]
    uses: int = 0


class Placer:
    """In a large cluster, ranks all nodes only now and then.

    In between, only a shortlist of the best nodes and a few holders of the snapshot are ranked.
    """

    def __init__(self, monitor: NodeMonitor, scheduler: Scheduler, waiting: WaitingRoom) -> None:
        self._waiting = waiting
        self._monitor = monitor
        self._scheduler = scheduler
        self._shortlists: dict[Placement, _Shortlist] = {}
        self._listed_at = 0.0

    def rank(self, placement: Placement, among: Iterable[RemoteNode]) -> list[RemoteNode]:
        nodes = {node.name: node for node in among if node.takes_work}
        ranked = self._scheduler.rank(placement, [node.report for node in nodes.values()])
        return [nodes[report.id] for report in ranked]

    def _shortlist(self, placement: Placement) -> list[RemoteNode]:
        if self._listed_at != self._monitor.polled_at:
            self._shortlists, self._listed_at = {}, self._monitor.polled_at
        kind, nodes = replace(placement, snapshot_id=""), self._monitor.nodes
        known = self._shortlists.get(kind)
        if not known or known.uses >= _SHORTLIST_USES:
            best = self.rank(kind, nodes.values())[:_SHORTLIST]
            known = self._shortlists[kind] = _Shortlist(best)
        known.uses += 1
        holders = itertools.islice(self._monitor.holders.get(placement.snapshot_id, ()), _HOLDERS)
        return [*known.nodes, *(nodes[name] for name in holders)]

    def _best(self, placement: Placement, tried: Collection[str]) -> RemoteNode | None:
        nodes = self._monitor.nodes
        if len(nodes) > _SHORTLIST + _HOLDERS:
            few = (node for node in self._shortlist(placement) if node.name not in tried)
            if ranked := self.rank(placement, few):
                return ranked[0]
            self._shortlists.clear()
        ranked = self.rank(placement, (node for node in nodes.values() if node.name not in tried))
        return ranked[0] if ranked else None

    def _best_or_preferred(
        self, placement: Placement, tried: Collection[str], preferred: Collection[str]
    ) -> RemoteNode | None:
        if not (best := self._best(placement, tried)) or not preferred:
            return best
        nodes, most = self._monitor.nodes, best.report.sandboxes * _UNEVEN_SHARE + _UNEVEN_COUNT
        among = (nodes[name] for name in preferred if name in nodes and name not in tried)
        ranked = self.rank(placement, (node for node in among if node.report.sandboxes < most))
        return ranked[0] if ranked else best

    async def place_or_wait(
        self,
        owner: str,
        placement: Placement,
        start: Callable[[RemoteNode], Awaitable[T]],
        preferred: Collection[str] = (),
    ) -> T:
        """`place`, but the request waits in the queue for a while if no node has room."""

        async def require_room() -> None:
            is_full = not self._best(placement, ())
            if is_full and isinstance(shortage := self.shortage(placement), CapacityError):
                raise shortage

        await self._monitor.require_up()
        deadline = self._waiting.deadline()
        while True:
            await self._waiting.admit(owner, require_room, deadline)
            try:
                return await self.place(placement, start, preferred)
            except QuotaError:
                raise
            except CapacityError:  # the nodes know better than their reports
                if asyncio.get_running_loop().time() + _RETRY_SECONDS > deadline:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def may_go_straight_to(self, node: RemoteNode, placement: Placement) -> bool:
        """Whether `node` has room, and no earlier request waits in the queue."""
        return len(self._waiting) == 0 and bool(self.rank(placement, [node]))

    async def place(
        self,
        placement: Placement,
        start: Callable[[RemoteNode], Awaitable[T]],
        preferred: Collection[str] = (),
    ) -> T:
        tried: set[str] = set()
        refusal: AenvError | None = None
        await self._monitor.require_up()
        for _ in range(_MAX_TRIES):
            if not (node := self._best_or_preferred(placement, tried, preferred)):
                break
            tried.add(node.name)
            try:
                async with node.reserving(placement.resources):
                    return await start(node)
            except QuotaError:
                raise
            except REFUSALS as error:
                # Clients wait for room, so that refusal is the one to pass on.
                refusal = refusal if isinstance(refusal, CapacityError) else error
        raise refusal or self.shortage(placement)

    def shortage(self, placement: Placement) -> AenvError:
        """The error for a placement that no node takes: CapacityError only if waiting can help."""
        known = [node.report for node in self._monitor.nodes.values() if node.report.vmm]
        suited = [report for report in known if report.suits(placement)]
        if not suited:
            message = f"no node of the cluster runs {placement.vmm}"
            if placement.cpu:
                message += f" on a CPU like the one that saved it ({placement.cpu.model})"
            return UnsupportedError(message)
        if (most := max(report.memory_mb for report in suited)) < placement.resources.memory_mb:
            wanted = placement.resources.memory_mb
            return InvalidRequestError(f"the largest node has {most} MB, and not {wanted} MB")
        return CapacityError("no node of the cluster has room")
