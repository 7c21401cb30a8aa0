"""How far each worker has come in its start and in its stop."""

from enum import IntEnum

from aenv_core.host.shared import SharedCounts
from aenv_core.model.worker import Worker


class Stage(IntEnum):
    ABSENT = 0
    RECOVERED = 1
    """It has its sandboxes, and answers the other workers."""
    SERVING = 2
    CAUGHT_UP = 3
    """It has served the requests that waited through a restart."""
    STOPPING = 4
    SERVED = 5
    """It serves no more clients, but still answers the other workers."""
    CLOSING = 6


class Stages:
    def __init__(self, worker: Worker) -> None:
        self._counts = SharedCounts(worker, "stages", 1)

    def reach(self, stage: Stage) -> None:
        self._counts.own[0] = max(self._counts.own[0], stage)

    def clear(self, number: int) -> None:
        """For a worker that has ended."""
        self._counts.row(number)[0] = Stage.ABSENT

    def of(self, number: int) -> Stage:
        return Stage(self._counts.row(number)[0])

    def all(self) -> list[int]:
        return self._counts.column(0)

    def have_present_reached(self, stage: Stage) -> bool:
        return all(each == Stage.ABSENT or each >= stage for each in self.all())
