"""A *worker* is one of the processes of a node's server. Each owns a part of the sandboxes.

Worker 0 is the *main* one: the process that was started. It also does what a node does only once,
such as builds, and the other workers end with it. If another worker is lost, a *replacement* takes
over its number and its sandboxes.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ID_CHARACTERS = 20


@dataclass(frozen=True)
class Worker:
    number: int = 0
    count: int = 1
    folder: Path | None = None
    """A folder in memory that all workers share, and that goes with them. None for a lone one."""
    is_replacement: bool = False
    """The other workers were running already when this one started."""

    @property
    def is_main(self) -> bool:
        return not self.number

    def owner_of(self, name: str) -> int:
        """The worker that owns a sandbox or a machine, or a name that begins with the id of one."""
        return zlib.crc32(name[:ID_CHARACTERS].encode(errors="replace")) % self.count

    def owns(self, name: str) -> bool:
        return self.owner_of(name) == self.number

    def own_id(self, new_id: Callable[[], str]) -> str:
        """Draws ids until one is this worker's."""
        while not self.owns(drawn := new_id()):
            pass
        return drawn

    def named(self, name: str) -> str:
        """For something that each worker has one of. The main worker's has the plain name."""
        return name if self.is_main else f"{name}-{self.number}"


ALONE = Worker()
