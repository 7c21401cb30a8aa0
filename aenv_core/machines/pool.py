"""The warm pool: instances started before anyone asks, for the templates in recent demand.

A trainer seldom returns to a template soon. So the pool also keeps *blanks* of each size in demand:
instances that have all but a template, which they get when they are taken.
"""

import asyncio
import logging
from collections import deque
from dataclasses import dataclass, field
from functools import partial

from aenv_core.clock import Clock
from aenv_core.host.tasks import Tasks, wait_at_most
from aenv_core.machines.admission import Admission
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import NO_TERMS, Instances, StartTerms
from aenv_core.machines.node_load import Load
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import Resources
from aenv_core.model.record import Ending
from aenv_core.model.snapshot import Snapshot
from aenv_core.settings.workloads import PoolSettings

# A burst of new sandboxes, with their first commands, should not compete with their replacements.
_REFILL_DELAY_SECONDS, _MAX_REFILL_DELAYS = 0.02, 6
# Most of a slow boot is the wait for its ready command, which costs the host little.
_PARALLEL_REFILLS = 16

logger = logging.getLogger(__name__)


@dataclass
class Shelf:
    """The pool's instances of one template and size, or its blanks of one size."""

    snapshot: Snapshot
    resources: Resources
    terms: StartTerms
    wanted: int = 0
    """How many to keep ready. It grows by one with each request that found the shelf empty."""
    last_demand: float = 0
    refilling: int = 0
    ready: deque[Instance] = field(default_factory=deque)


class Pool:
    def __init__(
        self, settings: PoolSettings, instances: Instances, admission: Admission, clock: Clock
    ) -> None:
        self.instances = instances
        self.admission = admission
        self._settings = settings
        self._clock = clock
        self._shelves: dict[tuple[str, Resources, str | None], Shelf] = {}
        self._changed = asyncio.Event()
        self._taken = 0
        self._tasks = Tasks()
        self._tasks.spawn(self._keep_stocked())

    def count_ready(self) -> int:
        return sum(len(shelf.ready) for shelf in self._shelves.values())

    def load_of_refills(self) -> Load:
        """The memory that the pool is restoring."""
        sizes = (
            each.refilling * self.instances.load_of_start(each.snapshot, each.resources).incoming_mb
            for each in self._shelves.values()
            if each.refilling
        )
        return Load(incoming_mb=sum(sizes))

    def _has_room(self, snapshot: Snapshot, resources: Resources) -> bool:
        """Whether the node can take one more instance, beside its sandboxes and all in the pool."""
        admission = self.admission
        added = self.instances.load_of_start(snapshot, resources)
        load = admission.load + added + self.load_of_refills()
        for shelf in self._shelves.values():
            load += Load.of(shelf.resources, len(shelf.ready) + shelf.refilling)
        refusal = admission.refusal(snapshot, resources, load)
        return not refusal and not admission.is_short_of_memory()

    async def take(
        self, snapshot: Snapshot, resources: Resources, sharing_key: str | None = None
    ) -> Instance:
        """A ready instance, or else a new one."""
        is_shareable = snapshot.memory and not self.instances.capabilities.maps_memory
        terms = StartTerms(sharing_key=sharing_key if is_shareable else None)
        if not (self._settings.max_total and self._settings.max_per_template):
            return await self.instances.start_ready(snapshot, resources, terms)
        shelf = self._shelf_in_demand(snapshot, resources, terms)
        if shelf.ready:
            instance = shelf.ready.popleft()
            instance.started_by = "pool"
        else:
            instance = await self._start(shelf)
            shelf.wanted = min(shelf.wanted + 1, self._settings.max_per_template)
        instance.watch(None)
        self._taken += 1
        self._changed.set()
        return instance

    def _shelf_in_demand(
        self, snapshot: Snapshot, resources: Resources, terms: StartTerms
    ) -> Shelf:
        key = snapshot.id, resources, terms.sharing_key
        shelf = self._shelves.setdefault(key, Shelf(snapshot, resources, terms))
        shelf.last_demand = self._clock.monotonic()
        return shelf

    async def _start(self, shelf: Shelf) -> Instance:
        """For a request that has found its template's shelf empty."""
        start = partial(self.instances.start_ready, shelf.snapshot, shelf.resources, shelf.terms)
        if not self.instances.suits_blank(shelf.snapshot):
            return await start()
        blanks = self._shelf_in_demand(self.instances.blank, shelf.resources, NO_TERMS)
        if not blanks.ready:
            instance = await start()
            blanks.wanted = min(blanks.wanted + 1, self._settings.max_total // 2 or 1)
            return instance
        blank = blanks.ready.popleft()
        blank.watch(None)
        try:
            return await start(blank)
        finally:
            self.instances.end_if_unused(blank)

    def shrink(self, size: int) -> bool:
        """Keep at most `size` instances, of the latest demand. Returns whether any was ended."""
        excess = (ready := self.count_ready()) - max(size, 0)
        self.admission.loads.set_pooled(ready - max(excess, 0))
        if excess <= 0:
            return False
        for shelf in sorted(self._shelves.values(), key=lambda shelf: shelf.last_demand):
            while shelf.ready and excess:
                self._give_up_one(shelf)
                excess -= 1
        return True

    def drop(self, snapshot_id: str) -> None:
        """End the instances of a template's build that has been deleted."""
        for key in [key for key in self._shelves if key[0] == snapshot_id]:
            self._empty(self._shelves.pop(key))

    def _give_up_one(self, shelf: Shelf) -> None:
        self.instances.end(shelf.ready.pop())
        shelf.wanted = len(shelf.ready)

    def _empty(self, shelf: Shelf) -> None:
        shelf.wanted = 0
        while shelf.ready:
            self.instances.end(shelf.ready.pop())

    async def _keep_stocked(self) -> None:
        while True:
            await wait_at_most(self._changed, self._settings.idle_seconds / 4)
            await self._wait_for_lull()
            self._changed.clear()
            stale = self._clock.monotonic() - self._settings.idle_seconds
            for key in [key for key, shelf in self._shelves.items() if shelf.last_demand < stale]:
                self._empty(self._shelves.pop(key))
            self._begin_refills()
            self.admission.loads.set_pooled(self.count_ready())

    async def _wait_for_lull(self) -> None:
        for _ in range(_MAX_REFILL_DELAYS):
            taken = self._taken
            await asyncio.sleep(_REFILL_DELAY_SECONDS)
            if taken == self._taken:
                return

    def _begin_refills(self) -> None:
        shelves = sorted(self._shelves.values(), key=lambda shelf: -shelf.last_demand)
        refills = sum(shelf.refilling for shelf in shelves)
        stock = refills + sum(len(shelf.ready) for shelf in shelves)
        for shelf in shelves:
            while len(shelf.ready) + shelf.refilling < shelf.wanted and refills < _PARALLEL_REFILLS:
                if stock >= self._settings.max_total:
                    older = [s for s in shelves if s.ready and s.last_demand < shelf.last_demand]
                    if not older:
                        return
                    self._give_up_one(older[-1])
                    stock -= 1
                if not self._has_room(shelf.snapshot, shelf.resources):
                    return
                shelf.refilling += 1
                refills, stock = refills + 1, stock + 1
                self._tasks.spawn(self._refill(shelf))

    async def _refill(self, shelf: Shelf) -> None:
        try:
            instance = await self.instances.start_ready(
                shelf.snapshot, shelf.resources, shelf.terms
            )
        except AenvError as error:
            logger.warning("Cannot fill the warm pool: %s", error)
            shelf.wanted = len(shelf.ready)
            return
        finally:
            shelf.refilling -= 1
            self._changed.set()
        if len(shelf.ready) >= shelf.wanted or instance.lost:
            self.instances.end(instance)
            return

        def discard(_ending: Ending, _cause: str) -> None:
            shelf.ready.remove(instance)
            self.instances.end(instance)
            shelf.wanted = len(shelf.ready)

        instance.watch(discard)
        shelf.ready.append(instance)
        self.admission.loads.set_pooled(self.count_ready())

    async def aclose(self) -> None:
        await self._tasks.aclose()
        self.shrink(0)
