"""The slot indexes that are not taken."""

import heapq
from collections.abc import Callable, Iterable


class FreeIndexes:
    def __init__(self, indexes: Iterable[int]) -> None:
        self._heap = sorted(indexes)

    def take(self, is_usable: Callable[[int], bool]) -> int | None:
        """The lowest usable index, if there is one. The others stay free."""
        skipped = []
        while self._heap and not is_usable(self._heap[0]):
            skipped.append(heapq.heappop(self._heap))
        index = heapq.heappop(self._heap) if self._heap else None
        for each in skipped:
            self.give_back(each)
        return index

    def give_back(self, index: int) -> None:
        heapq.heappush(self._heap, index)
