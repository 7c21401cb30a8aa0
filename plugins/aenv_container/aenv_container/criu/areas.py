"""The table of a save's areas, whose format and terms additions/aenv-areas.h defines."""

import secrets
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

TABLE = "aenv-areas.img"
EARLIER_TABLE = "aenv-earlier.img"

_COUNTS, _FILE = struct.Struct("=3Q"), struct.Struct("=48sQ")
_AREA, _RUN = struct.Struct("=6Q"), struct.Struct("=4Q")
_MAX_EARLIER_FILES = 8


class Run(NamedTuple):
    address: int
    size: int
    file: str
    offset: int


def new_file_name() -> str:
    """No other save has that name, so a later save can refer to the file by it."""
    return f"pages-{secrets.token_hex(12)}.img"


@dataclass(frozen=True)
class AreaTable:
    content: bytes

    @classmethod
    def of_folder(cls, folder: Path) -> Self:
        """An empty table if the save has no areas."""
        return cls(
            image.read_bytes() if (image := folder / TABLE).exists() else bytes(_COUNTS.size)
        )

    def _starts(self) -> tuple[int, int]:
        """Where the areas begin, and the runs."""
        files, areas, _ = _COUNTS.unpack_from(self.content)
        at = _COUNTS.size + files * _FILE.size
        return at, at + areas * _AREA.size

    def used(self) -> dict[str, int]:
        """How many bytes of each file the save uses."""
        files = _FILE.iter_unpack(self.content[_COUNTS.size : self._starts()[0]])
        return {name.rstrip(b"\0").decode(): size for name, size in files}

    def runs_of(self, guest_pid: int) -> Iterator[Run]:
        names, (areas_at, runs_at) = list(self.used()), self._starts()
        for pid, *_, first, count in _AREA.iter_unpack(self.content[areas_at:runs_at]):
            if pid == guest_pid:
                runs = self.content[runs_at + first * _RUN.size :][: count * _RUN.size]
                for address, size, file, offset in _RUN.iter_unpack(runs):
                    yield Run(address, size, names[file], offset)

    def worth_reusing(self, sizes: Mapping[str, int]) -> list[str]:
        """Of the files in `sizes`, those that the next save should refer to.

        A file that is mostly outdated would waste space, and many files would slow each restore.
        The next save writes the others' pages again.
        """
        used = self.used()
        kept = [name for name in used if name in sizes and 2 * used[name] >= sizes[name]]
        kept.sort(key=used.__getitem__, reverse=True)
        return kept if len(kept) <= _MAX_EARLIER_FILES else kept[: _MAX_EARLIER_FILES // 2]

    def with_only(self, names: Collection[str]) -> bytes:
        """The table's content, in which all other files are marked as not to be used."""
        files = (_FILE.pack(name.encode() if name in names else b"", 0) for name in self.used())
        return self.content[: _COUNTS.size] + b"".join(files) + self.content[self._starts()[0] :]
