"""Keeps a node's whole copies within a budget, by deleting copies that can be got again."""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from aenv_core.catalog import snapshots as queries
from aenv_core.catalog import sweep, templates
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.keys import chunk_key
from aenv_core.host.tasks import wait_at_most
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import AenvError, CorruptDataError, NotFoundError
from aenv_core.model.snapshot import StoredFile
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.chunks import ChunkedFiles
from aenv_core.snapshots.work import batches, together

T = TypeVar("T")

_CHECKS_AT_ONCE = 16
_EVICTED_SUFFIX = ".evicted"
_MIN_PAUSE_SECONDS, _PAUSE_PER_SEARCH = 0.25, 20
_MAX_WAIT_SECONDS = 60
# A copy of this size comes back from a store on the same disk in about a tenth of a second.
_SMALL_LAYER_BYTES = 64 << 20
_KEPT_SMALL_LAYERS_BYTES = 128 << 20

logger = logging.getLogger(__name__)


class FileUses:
    """Which files are attached, and when each of the other files last was."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.ended_at: dict[str, float] = {}
        self.changed = asyncio.Event()
        """Set when the node has a new copy, or the store has a new file."""
        self.may_pull = asyncio.Event()
        """Clear while the node is over its budget, and storing its builds will free room."""
        self.may_pull.set()

    async def wait_for_room(self, log: Callable[[str], None]) -> None:
        """Keeps pulls from outrunning the store. A store that is away only slows them."""
        if not self.may_pull.is_set():
            log("Waiting for earlier images to reach the store, to keep to the node's disk budget")
            await wait_at_most(self.may_pull, _MAX_WAIT_SECONDS)

    @contextmanager
    def of(self, file_id: str) -> Iterator[None]:
        self.counts[file_id] += 1
        try:
            yield
        finally:
            self.counts[file_id] -= 1
            if not self.counts[file_id]:
                del self.counts[file_id]
            self.ended_at[file_id] = time.time()

    def keep_only(self, file_ids: set[str]) -> None:
        self.ended_at = {name: at for name, at in self.ended_at.items() if name in file_ids}


def _copies(folder: Path) -> dict[str, os.stat_result]:
    """The status of each copy, by name. Also finishes deletions that a crash cut short."""
    found = {}
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if path.suffix == _EVICTED_SUFFIX:
                path.unlink()
            else:
                found[path.name] = path.stat()
    return found


def _allocated(status: os.stat_result) -> int:
    return status.st_blocks * 512


@dataclass(frozen=True)
class DiskBudget:
    limit_mb: int | None
    """`snapshots.max_local_mb`."""
    free_mb: Callable[[], int]
    has_store: bool = False
    """Whether the store is in the home, and files are fetched from it whole."""

    @classmethod
    def of(cls, settings: Settings, free_mb: Callable[[], int]) -> Self:
        backends = settings.backends.snapshot_store, settings.backends.block_storage
        is_elsewhere = settings.plugins.get("filesystem", {}).get("path")
        has_store = backends == ("filesystem", "local") and not is_elsewhere
        return cls(settings.snapshots.max_local_mb, free_mb, has_store)

    def excess(self, used: int) -> int:
        """Without a limit, copies get half of the room that the disk has for them."""
        if self.limit_mb is None:
            return (used - (self.free_mb() << 20)) // 2
        return used - (self.limit_mb << 20)


class Evictor:
    """Enforces the `DiskBudget`."""

    def __init__(
        self,
        catalog: Catalog,
        store: SnapshotStore,
        folder: Path,
        uses: FileUses,
        budget: DiskBudget,
        node: str,
    ) -> None:
        self._catalog = catalog
        self._store = store
        self._source = ChunkedFiles(store, folder)
        self._folder = folder
        self._uses = uses
        self._budget = budget
        self._node = node
        self._search_seconds = 0.0

    async def run(self, seconds: float) -> None:
        """Runs a pass every `seconds`, and sooner after a change or while over the budget."""
        while True:
            self._uses.changed.clear()
            awaits_store = False
            try:
                if is_over := await self.evict():
                    awaits_store = bool(await self._catalog.run(templates.unpublished, self._node))
            except (AenvError, OSError) as error:
                logger.warning("Cannot keep to the node's disk budget: %s", error)
                self._uses.may_pull.set()
                await asyncio.sleep(seconds)
                continue
            (self._uses.may_pull.clear if awaits_store else self._uses.may_pull.set)()
            # Starts wait behind a search of a large catalog, so searches must be rare there.
            await asyncio.sleep(max(_MIN_PAUSE_SECONDS, self._search_seconds * _PAUSE_PER_SEARCH))
            await wait_at_most(self._uses.changed, min(1, seconds) if is_over else seconds)

    async def evict(self) -> bool:
        """Deletes copies, the longest unused first. Returns whether the rest exceed the budget."""
        self._search_seconds = 0
        copies = await self._timed(asyncio.to_thread(_copies, self._folder))
        if self._budget.has_store:
            await self._drop_small_layers(copies)
        excess = self._budget.excess(sum(map(_allocated, copies.values())))
        if excess <= 0:
            return False
        await self._timed(self._catalog.run(queries.forget_unused_images, self._node))
        stored = await self._timed(self._catalog.run(queries.stored_file_ids))
        # Cached steps are not in the store. They count, since a last step holds most of a disk.
        spare = (
            await self._timed(self._catalog.run(sweep.spare_file_ids)) - self._uses.counts.keys()
        )
        for name in self._coldest_first(stored | spare, copies):
            if excess <= 0:
                break
            if name not in stored:
                await self._catalog.run(sweep.forget_steps, name)
            elif not await self._delete_copy(StoredFile(name, "", copies[name].st_size)):
                continue
            excess -= _allocated(copies[name])
        return excess > 0

    async def _timed(self, search: Awaitable[T]) -> T:
        now = asyncio.get_running_loop().time
        began, found = now(), await search
        self._search_seconds += now() - began
        return found

    def _coldest_first(self, names: set[str], copies: dict[str, os.stat_result]) -> list[str]:
        ended_at = self._uses.ended_at
        return sorted(names & copies.keys(), key=lambda n: ended_at.get(n, copies[n].st_mtime))

    async def _drop_small_layers(self, copies: dict[str, os.stat_result]) -> None:
        """Most of a large set of images is such layers. Also takes what it deletes off `copies`."""
        idle = copies.keys() - self._uses.counts.keys()
        sizes = {n: size for n in idle if (size := _allocated(copies[n])) <= _SMALL_LAYER_BYTES}
        if sum(sizes.values()) <= _KEPT_SMALL_LAYERS_BYTES:
            return
        names = await self._timed(self._catalog.run(queries.stored_layer_ids)) & sizes.keys()
        excess = sum(sizes[name] for name in names) - _KEPT_SMALL_LAYERS_BYTES
        for name in self._coldest_first(names, copies):
            if excess > 0 and await self._delete_copy(StoredFile(name, "", copies[name].st_size)):
                excess -= sizes[name]
                del copies[name]

    async def _delete_copy(self, file: StoredFile) -> bool:
        if file.id in self._uses.counts or not await self._is_whole_in_store(file):
            return False
        if file.id in self._uses.counts:
            return False
        # Renamed on the loop, so that no start finds the copy and then loses it. Unlinking is slow.
        renamed = self._folder / f".{file.id}{_EVICTED_SUFFIX}"
        with suppress(FileNotFoundError):
            self._source.local_path(file).rename(renamed)
            await asyncio.to_thread(renamed.unlink)
        return True

    async def _is_whole_in_store(self, file: StoredFile) -> bool:
        try:
            keys = [chunk_key(chunk.name) for chunk in (await self._source.index(file)).chunks]
        except (NotFoundError, CorruptDataError):
            return False
        for batch in batches(keys, _CHECKS_AT_ONCE):
            if not all(await together(map(self._store.exists, batch))):
                return False
        return True
