"""Searches the memory that CRIU has dumped of one process."""

import mmap
import os
import sys
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from aenv_container.criu import images
from aenv_container.criu.protobuf import Message

_PAGES_ID, _ADDRESS, _PAGE_COUNT = 1, 1, 5  # of images/pagemap.proto
# A search holds the GIL, so it goes piece by piece.
_PIECE = 1 << 20
_WORD, _INT = 8, 4


class Pages:
    def __init__(self, folder: Path, pid: int) -> None:
        """`pid` is the guest's."""
        head, *runs = map(Message, images.read(folder / f"pagemap-{pid}.img"))
        self._path = folder / f"pages-{head.number(_PAGES_ID)}.img"
        self._addresses = [run.number(_ADDRESS) for run in runs]
        sizes = (run.number(_PAGE_COUNT) * mmap.PAGESIZE for run in runs)
        self._offsets = list(accumulate(sizes, initial=0))

    def find(self, words: bytes) -> Iterator[int]:
        """The aligned addresses that hold them."""
        with self._path.open("rb", buffering=0) as file:
            for start in range(0, self._offsets[-1], _PIECE):
                piece, at = os.pread(file.fileno(), _PIECE + len(words) - 1, start), -1
                while (at := piece.find(words, at + 1)) >= 0:
                    if not at % _WORD:
                        run = bisect_right(self._offsets, start + at) - 1
                        yield self._addresses[run] + start + at - self._offsets[run]

    def int_at(self, address: int) -> int:
        """0 in a page that was never written."""
        run = bisect_right(self._addresses, address) - 1
        offset = self._offsets[run] + address - self._addresses[run]
        if run < 0 or offset >= self._offsets[run + 1]:
            return 0
        with self._path.open("rb", buffering=0) as file:
            return int.from_bytes(os.pread(file.fileno(), _INT, offset), sys.byteorder)
