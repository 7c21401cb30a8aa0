"""The `FileSource` that block storage reads from, and reports failed reads to."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path

from aenv_core.interfaces.images import MappedImage
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import CorruptDataError, NotFoundError
from aenv_core.model.snapshot import StoredFile
from aenv_core.snapshots.assembler import FileAssembler
from aenv_core.snapshots.chunks import ChunkedFiles

OpenMap = Callable[[bytes], AbstractAsyncContextManager[MappedImage]]
FailureWatcher = Callable[[StoredFile, str, bool], None]
"""Gets the file, the cause, and whether the failure is lasting."""

_MAX_FAILURES = 1024

logger = logging.getLogger(__name__)


class _LostError(CorruptDataError):
    pass


def lost_file(file: StoredFile, cause: object) -> CorruptDataError:
    return _LostError(
        f"saved file {file.id} is missing or damaged on this node, "
        f"and the snapshot store has no good copy ({cause})"
    )


@contextmanager
def reporting_loss(file: StoredFile) -> Iterator[None]:
    """Turns a missing or damaged blob of `file` into an error that names the file."""
    try:
        yield
    except _LostError:
        raise
    except (NotFoundError, CorruptDataError) as error:
        raise lost_file(file, error) from error


class NodeFileSource(ChunkedFiles):
    """Also remembers the latest failed read of each file."""

    def __init__(self, store: SnapshotStore, folder: Path, open_map: OpenMap | None) -> None:
        super().__init__(store, folder)
        self._assembler = FileAssembler()
        self._open_map = open_map
        self.failures: dict[str, tuple[float, str, bool]] = {}
        self._watchers: list[FailureWatcher] = []

    def watch_failures(self, watcher: FailureWatcher) -> None:
        """Call `watcher` for each failed read that block storage reports from now on."""
        self._watchers.append(watcher)

    async def aclose(self) -> None:
        await self._assembler.aclose()

    async def whole_copy(self, file: StoredFile) -> Path:
        with reporting_loss(file):
            return await self._assembler.whole_copy(file, self)

    @asynccontextmanager
    async def open_image(self, file: StoredFile) -> AsyncIterator[MappedImage]:
        assert self._open_map
        stored = await asyncio.to_thread((await self.whole_copy(file)).read_bytes)
        async with self._open_map(stored) as image:
            yield image

    def report(self, file: StoredFile, cause: str, *, is_lasting: bool = False) -> None:
        if self.failures.get(file.id, (0, ""))[1] != cause:
            logger.error("A read of file %s failed: %s", file.id, cause)
        self.note_failure(file, cause, is_lasting)

    def note_failure(self, file: StoredFile, cause: str, is_lasting: bool) -> None:
        self.failures.pop(file.id, None)
        self.failures[file.id] = time.monotonic(), cause, is_lasting
        if len(self.failures) > _MAX_FAILURES:
            del self.failures[next(iter(self.failures))]
        for watcher in self._watchers:
            watcher(file, cause, is_lasting)

    def failure(self, files: Iterable[StoredFile], since: float = 0) -> tuple[str, bool] | None:
        """The cause of the latest failed read of any of `files`, and whether it is lasting."""
        found = (self.failures[file.id] for file in files if file.id in self.failures)
        latest = max(found, default=None)
        return latest[1:] if latest and latest[0] >= since else None
