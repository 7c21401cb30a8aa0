"""Searches the memory that CRIU has dumped of one process."""

import os
import sys
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path

from aenv_container.criu.areas import AreaTable, Run
from aenv_container.criu.images import Pagemap

# A search holds the GIL, so it goes piece by piece.
_PIECE = 1 << 20
_WORD, _INT = 8, 4


class DumpedMemory:
    def __init__(
        self, folder: Path, earlier: Mapping[str, Path], guest_pid: int, held: ExitStack
    ) -> None:
        """`earlier` has the files that the dump only refers to. `held` closes all files."""
        pagemap, offset = Pagemap(folder / f"pagemap-{guest_pid}.img"), 0
        self._runs = list(AreaTable.of_folder(folder).runs_of(guest_pid))
        for address, size in pagemap.runs():
            self._runs.append(Run(address, size, pagemap.pages.name, offset))
            offset += size
        self._runs.sort()
        self._files = {
            name: held.enter_context(earlier.get(name, folder / name).open("rb", buffering=0))
            for name in {run.file for run in self._runs}
        }

    def _read(self, run: Run, start: int, size: int) -> bytes:
        size = min(size, run.size - start)
        return os.pread(self._files[run.file].fileno(), size, run.offset + start)

    def find(self, words: bytes) -> Iterator[int]:
        """The word-aligned addresses at which the memory holds `words`."""
        piece, end = b"", 0
        for run in self._runs:
            for start in range(0, run.size, _PIECE):
                # A match may begin in the piece before.
                carried = piece[1 - len(words) :] if end == run.address + start else b""
                piece, at = carried + self._read(run, start, _PIECE), -1
                first = run.address + start - len(carried)
                end = first + len(piece)
                while (at := piece.find(words, at + 1)) >= 0:
                    if not (first + at) % _WORD:
                        yield first + at

    def int_at(self, address: int) -> int:
        """The 32-bit number there, which is 0 in a page that was never written."""
        run = self._runs[bisect_right(self._runs, address, key=lambda run: run.address) - 1]
        if not 0 <= address - run.address < run.size:
            return 0
        return int.from_bytes(self._read(run, address - run.address, _INT), sys.byteorder)
