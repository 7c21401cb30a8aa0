"""What the machines of all a node's workers ask of the host."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, fields

from aenv_core.host.shared import SharedCounts
from aenv_core.model.machine import Resources
from aenv_core.model.worker import Worker


@dataclass(frozen=True)
class Load:
    """What some machines ask of the host."""

    machines: int = 0
    promised_mb: int = 0
    """The sum of the machines' memory limits."""
    incoming_mb: int = 0
    """Memory that is about to be restored, and so not yet in use."""

    cpus: int = 0
    disk_mb: int = 0

    @classmethod
    def of(cls, resources: Resources, count: int = 1) -> "Load":
        cpus, disk_mb = count * resources.cores, count * resources.disk_mb
        return cls(count, count * resources.memory_mb, 0, cpus, disk_mb)

    @classmethod
    def of_all(cls, sizes: Iterable[Resources], count: int = 1) -> "Load":
        return sum((cls.of(size, count) for size in sizes), cls())

    def __add__(self, other: "Load") -> "Load":
        return Load(*map(operator.add, vars(self).values(), vars(other).values()))

    def __sub__(self, other: "Load") -> "Load":
        return Load(*map(operator.sub, vars(self).values(), vars(other).values()))


_SIZE = len(fields(Load))
_ALL, _RUNNING, _POOLED, _SANDBOXES = 0, _SIZE, 2 * _SIZE, 2 * _SIZE + 1


class NodeLoad:
    """Each worker counts its own share. A lost worker's stands until its replacement counts."""

    def __init__(self, worker: Worker) -> None:
        self._counts = SharedCounts(worker, "load", _SANDBOXES + 1)
        self._is_alone = worker.count == 1
        self.own = Load()
        """The worker's running, frozen and starting sandboxes. The warm pool is left out."""
        self.own_running = Load()

    def count(self, change: Load) -> None:
        self.own += change
        self._share(_ALL, self.own)

    def count_running(self, change: Load) -> None:
        self.own_running += change
        self._share(_RUNNING, self.own_running)

    def set_pooled(self, count: int) -> None:
        self._counts.own[_POOLED] = count

    def set_sandboxes(self, count: int) -> None:
        self._counts.own[_SANDBOXES] = count

    def _share(self, first: int, load: Load) -> None:
        if not self._is_alone:
            for column, value in enumerate(vars(load).values(), first):
                self._counts.own[column] = value

    def _total(self, first: int) -> Load:
        return Load(*map(self._counts.total, range(first, first + _SIZE)))

    def all(self) -> Load:
        return self.own if self._is_alone else self._total(_ALL)

    def running(self) -> Load:
        return self.own_running if self._is_alone else self._total(_RUNNING)

    def sandboxes(self) -> int:
        """The paused ones too."""
        return self._counts.total(_SANDBOXES)

    def machines_by_worker(self) -> list[int]:
        return self._counts.column(_ALL)

    def may_free_room(self, number: int) -> bool:
        """Whether that worker has a machine in its pool, or one that does not run."""
        row = self._counts.row(number)
        return bool(row[_POOLED] or row[_ALL] > row[_RUNNING])
