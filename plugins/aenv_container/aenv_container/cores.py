"""Which cores each sandbox runs on.

A sandbox is pinned to as many cores as it asked for, since that is what `nproc` counts. Pinning
keeps the kernel from evening out the load, so `rebalance` does that.
"""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.shared import SharedCounts
from aenv_core.model.worker import Worker

_FULL, _SPARE = 0.9, 0.5
_BUSY_SANDBOX = 0.05


def plan_moves(
    loads: Mapping[int, float],
    pins: Mapping[str, Collection[int]],
    use: Mapping[str, float],
    taken: Collection[int] = (),
) -> dict[str, set[int]]:
    """From each full core that busy sandboxes share, move the least busy to a spare core.

    The cores in `taken` have a busy sandbox of another worker's, which will stay there.
    """
    spare = sorted((core for core in loads if loads[core] < _SPARE), key=loads.__getitem__)
    busy = [name for name in use if use[name] > _BUSY_SANDBOX]
    moves: dict[str, set[int]] = {}
    for full in (core for core in loads if loads[core] > _FULL):
        sharing = [name for name in busy if full in pins[name] and name not in moves]
        if len(sharing) + (full in taken) < 2:
            continue
        name = min(sharing, key=use.__getitem__)
        target = next((core for core in spare if core not in pins[name]), None)
        if target is not None:
            spare.remove(target)
            moves[name] = {*pins[name], target} - {full}
    return moves


def _core_ticks() -> dict[int, tuple[int, int]]:
    """Each core's idle and total time."""
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines()[1:])
    return {
        int(name[3:]): (int(ticks[3]) + int(ticks[4]), sum(map(int, ticks[:8])))
        for name, *ticks in lines
        if name.startswith("cpu")
    }


class CoreAllocator:
    """Pins each container to the least used cores. Thread-safe and blocking."""

    def __init__(self, available: Sequence[int], worker: Worker) -> None:
        self._available = available
        self._worker = worker
        size = max(available) + 1
        self._counts, self._favoured_counts, self._busy = tables = [
            SharedCounts(worker, f"cores-{name}", size) for name in ("all", "favoured", "busy")
        ]
        """How many containers each worker has on each core."""
        for table in tables:
            _set_counts(table, ())
        self._pins: dict[str, set[int]] = {}
        self._cgroups: dict[str, Cgroup] = {}
        self._favoured: set[str] = set()
        self._lock = threading.Lock()
        self._ticks = _core_ticks()
        self._cpu_seconds: dict[str, float] = {}

    def assign(self, name: str, cgroup: Cgroup, count: int) -> None:
        if count < len(self._available):
            with self._lock:
                self._cgroups[name] = cgroup
                self._pin(name, set(sorted(self._available, key=self._counts.total)[:count]))

    def reassign(self, name: str, cgroup: Cgroup, count: int) -> None:
        self.release(name)
        cgroup.pin(self._available)
        self.assign(name, cgroup, count)

    def favour(self, name: str, is_favoured: bool) -> None:
        """Move a container to the cores that the fewest other favoured ones have, to stay there."""
        with self._lock:
            self._unfavour(name)
            if not (is_favoured and (own := self._pins.get(name))):
                return
            taken = self._favoured_counts.total
            best = sorted(self._available, key=lambda core: (taken(core), core not in own))
            self._pin(name, set(best[: len(own)]))
            self._favoured.add(name)
            _add(self._favoured_counts, self._pins[name], 1)

    def _unfavour(self, name: str) -> None:
        if name in self._favoured:
            self._favoured.remove(name)
            _add(self._favoured_counts, self._pins[name], -1)

    def _pin(self, name: str, cores: set[int]) -> None:
        _add(self._counts, self._pins.get(name, ()), -1)
        _add(self._counts, cores, 1)
        self._pins[name] = cores
        self._cgroups[name].pin(cores)

    def release(self, name: str) -> None:
        with self._lock:
            self._unfavour(name)
            _add(self._counts, self._pins.pop(name, ()), -1)
            self._cgroups.pop(name, None)

    def rebalance(self, elapsed: float) -> None:
        earlier, self._ticks = self._ticks, _core_ticks()
        loads = {
            core: 1 - (idle - earlier[core][0]) / max(1, total - earlier[core][1])
            for core, (idle, total) in self._ticks.items()
            if core in self._available and core in earlier
        }
        earlier_seconds, self._cpu_seconds = self._cpu_seconds, {}
        if not (loads and min(loads.values()) < _SPARE and max(loads.values()) > _FULL):
            _set_counts(self._busy, ())
            return  # so that idle sandboxes cost nothing
        for name, cgroup in list(self._cgroups.items()):
            with suppress(OSError):  # the container has just ended
                self._cpu_seconds[name] = cgroup.cpu_seconds()
        with self._lock:
            use = {
                name: (seconds - earlier_seconds[name]) / elapsed
                for name, seconds in self._cpu_seconds.items()
                if name in earlier_seconds and name in self._pins and name not in self._favoured
            }
            for name, cores in plan_moves(loads, self._pins, use, self._taken()).items():
                self._pin(name, cores)
            busy = (self._pins[name] for name in use if use[name] > _BUSY_SANDBOX)
            _set_counts(self._busy, chain.from_iterable(busy))

    def _taken(self) -> list[int]:
        """Of two workers' containers on one core, the one of the later worker moves."""
        earlier = self._worker.number
        return [core for core in self._available if any(self._busy.column(core)[:earlier])]


def _add(table: SharedCounts, cores: Iterable[int], amount: int) -> None:
    for core in cores:
        table.own[core] += amount


def _set_counts(table: SharedCounts, cores: Iterable[int]) -> None:
    counts = Counter(cores)
    for core in range(len(table.own)):
        table.own[core] = counts[core]
