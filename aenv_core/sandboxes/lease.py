"""Whether this node can be sure that its stored sandboxes have not passed to another."""

import asyncio
import math
import time

from aenv_core.host.shared import SharedCounts
from aenv_core.model.errors import UnavailableError
from aenv_core.model.worker import ALONE, Worker

_LATE_HEARTBEATS = 3
_POLL_SECONDS = 0.25
_RENEWED_AT, _STEADY_FROM, _UNCERTAIN, _RECONCILED = range(4)


def now() -> float:
    """A monotonic clock that also counts the time in which the host was suspended."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Lease:
    """Each heartbeat renews the lease. A single node has none, and its lease lasts for ever."""

    def __init__(
        self,
        heartbeat_seconds: float = math.inf,
        lost_seconds: float = math.inf,
        worker: Worker = ALONE,
    ) -> None:
        """The main worker renews the lease for all workers."""
        self._late_seconds = _LATE_HEARTBEATS * heartbeat_seconds
        self._lost_seconds = lost_seconds
        self._shared = SharedCounts(worker, "lease", 4)
        self._times = self._shared.row(0).cast("B").cast("d")
        if worker.is_main:
            self._times[_RENEWED_AT], self._times[_STEADY_FROM] = now(), -math.inf

    @property
    def uncertain_writes(self) -> int:
        """How many writes may or may not have reached the catalog since the last `reconcile`."""
        return self._shared.total(_UNCERTAIN) - self._shared.total(_RECONCILED)

    def note_uncertain_write(self) -> None:
        self._shared.own[_UNCERTAIN] += 1

    def note_reconciled(self, writes: int) -> None:
        self._shared.own[_RECONCILED] += writes

    def _age(self) -> float:
        return now() - self._times[_RENEWED_AT]

    def renew(self, asked_at: float) -> None:
        if (gap := self._age()) > self._late_seconds:
            self._times[_STEADY_FROM] = now() + min(gap, self._lost_seconds)
        self._times[_RENEWED_AT] = asked_at

    def require(self) -> None:
        # The other half of the time lets a start be recorded or undone before any other begins.
        if self.uncertain_writes or self._age() > self._lost_seconds / 2:
            raise UnavailableError("the node has lost touch with the catalog")

    async def until_steady(self) -> None:
        """Wait out an outage of the catalog and as long again, so that callers can renew."""
        while self._age() > self._late_seconds or now() < self._times[_STEADY_FROM]:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)
