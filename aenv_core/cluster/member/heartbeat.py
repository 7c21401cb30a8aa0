"""Tells the catalog that this node is alive, and acts on the mode that the catalog returns."""

import asyncio
import logging
import time
from collections import ChainMap
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from aenv_core.catalog import nodes
from aenv_core.cluster.member.joining import Membership
from aenv_core.cluster.reports import PULSE, TRAITS, Pulse, Traits
from aenv_core.host.tasks import Tasks, keep_repeating
from aenv_core.model.errors import AenvError, UnavailableError
from aenv_core.model.node import NodeMode
from aenv_core.node import Node
from aenv_core.peers.calls import Peers
from aenv_core.peers.stages import Stage
from aenv_core.sandboxes.lease import now
from aenv_core.settings.cluster import ClusterSettings

_RETRY_DRAIN_SECONDS = 30

logger = logging.getLogger(__name__)


def _pulse_of(node: Node) -> Pulse:
    status = node.status()
    report = status.report
    return Pulse(
        time.time(),
        True,
        status.mode,
        report.sandboxes,
        report.requested,
        report.free_memory_mb,
        report.free_disk_mb,
        report.busy_cpus,
        status.paused,
        status.builds,
    )


def follow_heartbeat(
    settings: ClusterSettings, node: Node, peers: Peers
) -> Callable[[], Pulse | None]:
    """Offer what the `Heartbeat` asks of every worker. Returns the pulse that any worker knows."""
    sandboxes = node.sandboxes

    async def disown_all() -> None:
        sandboxes.ownership.disown_all()

    async def recent_templates() -> list[str]:
        return list(node.snapshots.recent_templates)

    peers.offer("node.reconcile", sandboxes.ownership.reconcile)
    peers.offer("node.disown_all", disown_all)
    peers.offer("node.evacuate", partial(sandboxes.moves.evacuate, settings.grace_seconds))
    peers.offer("node.recent_templates", recent_templates)

    def pulse() -> Pulse | None:
        is_usual = sandboxes.mode == NodeMode.ACTIVE and peers.stages.of(0) < Stage.STOPPING
        return _pulse_of(node) if is_usual else None

    return pulse


class Heartbeat:
    """Writes the node's reports, renews the node's lease, and drains the node when told to.

    Only the main worker has one.
    """

    def __init__(
        self, settings: ClusterSettings, membership: Membership, node: Node, peers: Peers
    ) -> None:
        self._peers = peers
        self._others_templates: frozenset[str] = frozenset()
        peers.offer("node.beat", self.beat)
        self._settings = settings
        self._membership = membership
        self._node = node
        self._times_lost = membership.state.times_lost
        self._recorded_traits: Traits | None = None
        self._beating = asyncio.Lock()
        self._tasks = Tasks()
        self._draining: asyncio.Task[None] | None = None
        self._is_serving = True
        self._is_leaving = self._is_drained = False
        self._problem: str | None = None
        node.sandboxes.mode = membership.state.mode

    def pulse(self) -> Pulse:
        pulse = _pulse_of(self._node)
        is_drained = self._is_drained and not (pulse.sandboxes or pulse.paused or pulse.builds)
        return replace(
            pulse, is_serving=self._is_serving, is_drained=is_drained, problem=self._problem
        )

    def _traits(self) -> Traits:
        status = self._node.status()
        report = status.report
        return replace(
            self._membership.traits,
            version=status.version,
            vmm=report.vmm,
            max_sandboxes=report.max_sandboxes,
            cpus=report.cpus,
            memory_mb=report.memory_mb,
            disk_mb=report.disk_mb,
            cpu=report.cpu,
            snapshots=self._others_templates.union(self._node.snapshots.recent_templates),
        )

    async def beat(self) -> None:
        async with self._beating:
            lease = self._membership.registration.lease
            asked_at, uncertain = now(), lease.uncertain_writes
            state = await self._report()
            if state.times_lost != self._times_lost:
                logger.warning("This node was declared lost, so it gives up what it ran")
            if uncertain or state.times_lost != self._times_lost:
                await self._peers.ask_all("node.reconcile")
            lease.note_reconciled(uncertain)
            self._times_lost = state.times_lost
            lease.renew(asked_at)
            mode = NodeMode.DRAINING if self._is_leaving else state.mode
            has_changed = mode != self._node.sandboxes.mode
            self._apply_mode(mode)
            if has_changed:  # report at once, so that no gateway goes by the earlier mode
                logger.info("This node is now %s", mode)
                await self._report()

    async def _report(self) -> nodes.RecordedState:
        registration, traits = self._membership.registration, self._traits()
        report = registration.name, self._membership.home_id, PULSE.dump_json(self.pulse()).decode()
        new_traits = None if traits == self._recorded_traits else TRAITS.dump_json(traits).decode()
        state = await registration.urgent_catalog.run(nodes.beat, *report, new_traits)
        if not state:  # an admin has removed this node
            await self._peers.ask_all("node.disown_all")
            state = await registration.catalog.run(
                nodes.join, *report, TRAITS.dump_json(traits).decode()
            )
        self._recorded_traits = traits
        return state

    def _apply_mode(self, mode: NodeMode) -> None:
        self._node.sandboxes.mode = mode
        should_drain = mode == NodeMode.DRAINING and not self._is_leaving
        if should_drain and not self._draining:
            self._draining = self._tasks.spawn(self._keep_draining())
        elif self._draining and not should_drain:
            self._draining.cancel()
            self._draining, self._is_drained, self._problem = None, False, None

    async def _drain(self) -> None:
        try:
            failures = ChainMap(*await self._peers.ask_all("node.evacuate"))
        except UnavailableError as error:
            self._problem, self._is_drained = str(error), False
            return
        is_idle = not (self._node.sandboxes.count() or self._node.templates.building)
        problems = [f"sandbox {sandbox_id}: {cause}" for sandbox_id, cause in failures.items()]
        try:
            if not await self._node.publisher.flush():
                problems.append("a snapshot cannot be copied to the store")
            if not await self._node.volumes.publisher.flush():
                problems.append("a volume cannot be copied to the store")
        except AenvError as error:
            problems.append(str(error))
        self._problem = problems[0] if problems else None
        self._is_drained = is_idle and not problems

    async def _keep_draining(self) -> None:
        while True:
            await self._drain()
            usual = self._settings.heartbeat_seconds
            await asyncio.sleep(_RETRY_DRAIN_SECONDS if self._problem else usual)

    async def _read_others_templates(self) -> None:
        answers = await self._peers.ask_others("node.recent_templates")
        self._others_templates = frozenset().union(*answers.values())

    async def _keep_beating(self) -> None:
        last_failure = None
        while True:
            due = now() + self._settings.heartbeat_seconds
            try:
                await self.beat()
                last_failure = None
            except AenvError as error:
                if str(error) != last_failure:
                    logger.warning("A heartbeat failed: %s", error)
                last_failure = str(error)
            except Exception:
                logger.exception("A heartbeat failed")
            await asyncio.sleep(due - now())

    @asynccontextmanager
    async def still_reporting(self) -> AsyncIterator[None]:
        """For the saves at a stop: if the node were declared lost, the unsaved would be too."""
        seconds = self._settings.heartbeat_seconds
        async with aclosing(Tasks()) as tasks:
            tasks.spawn(keep_repeating(self._report, seconds, "A heartbeat failed"))
            yield

    @asynccontextmanager
    async def running(self, *, drains_at_end: bool) -> AsyncIterator[None]:
        """Beat for as long as the context lasts, and then report that the node has stopped."""
        seconds = self._settings.heartbeat_seconds
        self._tasks.spawn(self._keep_beating())
        self._tasks.spawn(
            keep_repeating(self._read_others_templates, seconds, "A worker is silent")
        )
        try:
            yield
            if drains_at_end:
                self._is_leaving = True
                self._apply_mode(NodeMode.DRAINING)
                await self._drain()
        finally:
            self._is_serving = False
            await self._tasks.aclose()
            with suppress(AenvError, TimeoutError):
                async with asyncio.timeout(self._settings.heartbeat_seconds):
                    await self._report()
