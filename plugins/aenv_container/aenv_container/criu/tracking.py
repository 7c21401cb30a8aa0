"""What lets a container's next save leave out the pages that it has not written since the last."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from aenv_container.criu.areas import EARLIER_TABLE, TABLE, AreaTable
from aenv_container.criu.pack import read_index, read_member
from aenv_core.model.errors import CorruptDataError


class WriteTracking:
    """Holds one container's trackers: see additions/aenv-tracking.c. They end with this process."""

    def __init__(self) -> None:
        self.since = ""
        """`PackIndex.id` of the save since which the trackers have counted every write."""
        self._queue: socket.socket | None = None

    def descriptor(self) -> int:
        """A socket that sends to itself, and in whose queue CRIU leaves the trackers."""
        if not self._queue:
            self._queue = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._queue.bind("")
            self._queue.connect(self._queue.getsockname())
        return self._queue.fileno()

    def begin_dump(self, earlier: Mapping[str, Path], folder: Path) -> dict[str, Path]:
        """Tell CRIU of the `earlier` files that it may refer to, and return those."""
        since, self.since = self.since, ""  # a dump that fails may have restarted the trackers
        with suppress(CorruptDataError):  # the files are gone, so all pages are written
            if since and (index := read_index(earlier)).id == since and TABLE in index.members:
                table = AreaTable(read_member(earlier, index, TABLE))
                sizes = {name: size for name, size in index.large.items() if name in earlier}
                names = table.worth_reusing(sizes)
                (folder / EARLIER_TABLE).write_bytes(table.with_only(names))
                return {name: earlier[name] for name in names}
        return {}

    def close(self) -> None:
        if self._queue:
            self._queue.close()
