"""Gets an instance for a sandbox: waits for room, then takes one from the pool or starts one.

To make room, the warm pool goes first, and then frozen sandboxes go to disk.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from aenv_core.host.shared import locked
from aenv_core.machines.admission import Admission
from aenv_core.machines.group import Machines
from aenv_core.machines.group_start import GroupStart, NewGroup
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import Instances, StartTerms
from aenv_core.machines.node_load import Load
from aenv_core.machines.pool import Pool
from aenv_core.model.errors import CapacityError, UnavailableError
from aenv_core.model.group import member_sizes
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress
from aenv_core.model.snapshot import Snapshot
from aenv_core.settings.schema import Settings
from aenv_core.waiting import WaitingRoom

_NOTHING = Load()


class QueueTicket(NamedTuple):
    """Whose turn a start takes in the queue for room, and until when it waits."""

    owner: str
    deadline: float
    cpu_deadline: float


@dataclass(eq=False, repr=False)
class Supply:
    _settings: Settings
    _instances: Instances
    _admission: Admission
    pool: Pool
    _evict_frozen: Callable[[], Awaitable[bool]]
    """Frees the memory of one frozen sandbox, or returns False."""

    def __post_init__(self) -> None:
        limits = self._settings.sandboxes
        # In a cluster a node refuses at once, so that the gateway tries the next.
        seconds = 0 if self._settings.cluster.catalog_url else limits.queue_seconds
        self.queue = WaitingRoom(seconds, limits.queue_length)
        self._peers = self._instances.peers
        self._peers.offer("free_room", self._free_own_room)

    def queue_ticket(self, owner: str) -> QueueTicket:
        cpu_seconds = self._settings.sandboxes.cpu_queue_seconds
        cpu_deadline = asyncio.get_running_loop().time() + cpu_seconds
        return QueueTicket(owner, self.queue.deadline(), cpu_deadline)

    @asynccontextmanager
    async def instance(
        self,
        ticket: QueueTicket,
        snapshot: Snapshot,
        resources: Resources,
        terms: StartTerms,
        *,
        pooled: bool = False,
        replacing: Load = _NOTHING,
        new_group: NewGroup | None = None,
    ) -> AsyncIterator[Machines]:
        """The block must give the instance to a sandbox, or end it. Raises CapacityError.

        Room is held until the block ends. `replacing` is the load of a machine that then goes.
        """
        instances, sizes = self._instances, member_sizes(resources, snapshot.group)
        parts = new_group.templates if new_group else snapshot.parts()
        parts = list(map(instances.restorable, parts, sizes))
        added = sum(map(instances.load_of_start, parts, sizes), _NOTHING) - replacing
        added = replace(added, promised_mb=max(added.promised_mb, 0))
        # A sandbox that is replacing its machine has its place, so it does not queue.
        await self._take_room(None if replacing.machines else ticket, snapshot, resources, added)
        try:
            instance: Machines
            # The pool tells snapshots apart by id, and the parts of a group's all have the same.
            pooled &= bool(new_group or not snapshot.group)
            start = partial(self._start, pooled=pooled)
            if not snapshot.group:
                instance = await start(parts[0], resources, terms)
            elif new_group or not snapshot.memory:
                group = GroupStart(instances, snapshot, sizes, terms)
                instance = await instances.uninterrupted(
                    partial(group.boot, parts, start, new_group)
                )
            else:
                restore = GroupStart(instances, snapshot, sizes, terms).restore
                instance = await instances.repairing(
                    snapshot, partial(instances.uninterrupted, restore)
                )
            left = self._settings.sandboxes.max_count - self._admission.load.machines
            self.pool.shrink(left // self._peers.worker.count)
            yield instance
        finally:
            self._admission.loads.count(_NOTHING - added)

    async def _start(
        self, snapshot: Snapshot, resources: Resources, terms: StartTerms, *, pooled: bool
    ) -> Instance:
        # Only templates are pooled: a sandbox's saved processes would run on while they wait.
        if not (pooled and (snapshot.is_warm_template or not snapshot.memory)):
            return await self._instances.start_ready(snapshot, resources, terms)
        instance = await self.pool.take(snapshot, resources, terms.sharing_key)
        try:
            await instance.set_egress(terms.egress or Egress())
        except BaseException:
            self._instances.end(instance)
            raise
        return instance

    async def _take_room(
        self, ticket: QueueTicket | None, snapshot: Snapshot, resources: Resources, added: Load
    ) -> None:
        make_room, worker = partial(self._make_room, snapshot, resources, added), self._peers.worker
        if ticket:
            await self._admission.cpu_queue.wait(ticket.cpu_deadline)
        while True:
            await (
                self.queue.admit(ticket.owner, make_room, ticket.deadline)
                if ticket
                else make_room()
            )
            with locked(worker, "room"):  # another worker may have found the same room
                if worker.count == 1 or not self._refusal(snapshot, resources, added):
                    return self._admission.loads.count(added)

    def _refusal(
        self, snapshot: Snapshot, resources: Resources, added: Load
    ) -> CapacityError | None:
        load = self._admission.load + added + self.pool.load_of_refills()
        return self._admission.refusal(snapshot, resources, load)

    async def _make_room(self, snapshot: Snapshot, resources: Resources, added: Load) -> None:
        while refusal := self._refusal(snapshot, resources, added):
            if not (await self._free_own_room() or await self._free_others_room()):
                raise refusal

    async def _free_own_room(self) -> bool:
        if self.pool.shrink(0):
            await self._instances.wait_for_endings()
            return True
        return self._admission.has_disk() and await self._evict_frozen()

    async def _free_others_room(self) -> bool:
        for number in filter(self._admission.loads.may_free_room, self._peers.present_others()):
            with suppress(UnavailableError):
                if await self._peers.call(number, "free_room"):
                    return True
        return False

    async def relieve_pressure(self) -> None:
        """Free memory in the same order if the host is short of it, with no start waiting."""
        while self._admission.is_short_of_memory():
            if self.pool.shrink(0):
                await self._instances.wait_for_endings()
            elif not await self._evict_frozen():
                break
