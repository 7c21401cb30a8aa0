"""This node's snapshots and their files."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from aenv_core.catalog import snapshots as queries
from aenv_core.catalog.database import Catalog
from aenv_core.durable import sync
from aenv_core.flights import SingleFlight
from aenv_core.host.tasks import to_completion
from aenv_core.ids import new_id
from aenv_core.interfaces.storage import BlockStorage, Hint, SnapshotStore
from aenv_core.model.errors import AenvError, CorruptDataError, NotFoundError, UnsupportedError
from aenv_core.model.snapshot import EXT4, EXT4_LAYER, IMAGE, MEMORY, Snapshot, StoredFile
from aenv_core.snapshots.eviction import FileUses
from aenv_core.snapshots.hints import Hints
from aenv_core.snapshots.holds import Holds
from aenv_core.snapshots.pages import scan
from aenv_core.snapshots.source import NodeFileSource, OpenMap, lost_file, reporting_loss
from aenv_core.snapshots.volume import Volume
from aenv_core.snapshots.work import explaining_os_errors, run_sliced, together

T = TypeVar("T")

_MAX_RECENT_TEMPLATES = 256
_MAX_KNOWN = 10_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A finished file in the volume, which is to become a `StoredFile`."""

    path: Path
    format: str


@dataclass(eq=False)
class SnapshotService:
    """Adds snapshots and finds them, and makes their files readable on this node."""

    catalog: Catalog
    volume: Volume
    store: SnapshotStore
    _block_storage: BlockStorage
    node: str
    _open_map: OpenMap | None = None

    def __post_init__(self) -> None:
        self._known: dict[str, Snapshot] = {}
        self.recent_templates: dict[str, None] = {}
        """Templates' snapshots that were lately made or started here, for schedulers to prefer."""
        self._repairs: SingleFlight[bool] = SingleFlight()
        self.holds = Holds()
        self.secrets_released = asyncio.Event()
        """Set when a snapshot that holds a user's variables may have become unused."""
        self.source = NodeFileSource(self.store, self.volume.files, self._open_map)
        self.hints = Hints(self.catalog, self.store, self.holds)
        self.uses = FileUses()
        served = self._block_storage.image_format
        self.served_format = served.name if served else None

    async def aclose(self) -> None:
        await self.source.aclose()

    async def snapshot(self, snapshot_id: str) -> Snapshot:
        found = self._known.pop(snapshot_id, None)
        found = found or await self.catalog.run(queries.get_snapshot, snapshot_id)
        self._known[snapshot_id] = found
        if len(self._known) > _MAX_KNOWN:
            del self._known[next(iter(self._known))]
        return found

    def forget(self, snapshot_ids: Iterable[str]) -> None:
        for snapshot_id in snapshot_ids:
            self._known.pop(snapshot_id, None)
            self.recent_templates.pop(snapshot_id, None)

    def note_recent_template(self, snapshot_id: str) -> None:
        self.recent_templates[snapshot_id] = self.recent_templates.pop(snapshot_id, None)
        if len(self.recent_templates) > _MAX_RECENT_TEMPLATES:
            del self.recent_templates[next(iter(self.recent_templates))]

    def hold(self, snapshot: Snapshot) -> AbstractContextManager[None]:
        """Keeps the snapshot from being collected. Raises NotFoundError if that has begun."""
        # A bare image has no row to keep its files.
        return self.holds.keep(snapshot.id, *(f.id for f in snapshot.files_of(IMAGE).values()))

    async def local_memory(self, snapshot: Snapshot, held: AsyncExitStack) -> dict[str, Path]:
        """The snapshot's memory files that are on this node. They stay until `held` closes."""
        files = {n: f for n, f in snapshot.memory.items() if self._local_size(f) == f.size}
        try:
            held.enter_context(self.holds.keep(*([snapshot.id] if files else ())))
            return {name: await self.attach(file, held, whole=True) for name, file in files.items()}
        except AenvError:
            return {}

    async def held(self) -> set[str]:
        return self.holds.held()

    async def refuse(self, condemned: set[str], gone: set[str]) -> set[str]:
        """See `Holds.refuse`. Returns what is then refused."""
        self.holds.refuse(condemned, gone)
        self.forget(gone)
        return self.holds.refused

    async def seal(self, draft: Draft, image_key: str) -> StoredFile:
        """Adds an image's disk to the image cache."""

        async def record(files: dict[str, StoredFile], flush: Awaitable[object]) -> StoredFile:
            await flush  # first, since the row lets others find the file
            await self.catalog.run(queries.add_files, files.values(), image_key, self.node)
            self.uses.changed.set()
            return files[IMAGE]

        return await self._adopt_drafts({IMAGE: draft}, record, durable=True)

    async def add(
        self,
        owner: str,
        base: Snapshot,
        drafts: Mapping[str, Draft],
        held: ExitStack,
        *,
        parents: Sequence[str] = (),
        durable: bool = True,
    ) -> Snapshot:
        """A new snapshot: `base` with `drafts` as files, by role. Held until `held` closes.

        The first of `parents` that still exists is the one that the new snapshot most resembles.
        """

        async def record(files: dict[str, StoredFile], flush: Awaitable[object]) -> Snapshot:
            snapshot = replace(base, id=new_id(), files={**base.files, **files})
            held.enter_context(self.hold(snapshot))
            # Nothing refers to the new row before this returns, so it need not wait for the flush.
            row = owner, self.node, snapshot, parents, files.values()
            await together([flush, self.catalog.run(queries.add_snapshot, *row)])
            return snapshot

        if durable and drafts:  # a fork's save, which is not synced, may have written these
            reused = (file for role, file in base.files.items() if MEMORY in role)
            with explaining_os_errors("cannot save a snapshot on this node"):
                await together(asyncio.to_thread(sync, self.source.local_path(f)) for f in reused)
        return await self._adopt_drafts(drafts, record, durable=durable)

    async def _adopt_drafts(
        self,
        drafts: Mapping[str, Draft],
        record: Callable[[dict[str, StoredFile], Awaitable[object]], Awaitable[T]],
        *,
        durable: bool,
    ) -> T:
        paths = {role: self.volume.files / new_id() for role in drafts}

        def move() -> dict[str, StoredFile]:
            files = {}
            for role, draft in drafts.items():
                files[role] = StoredFile(paths[role].name, draft.format, draft.path.stat().st_size)
                draft.path.chmod(0o400)
                draft.path.rename(paths[role])
            return files

        def undo() -> None:
            for path in paths.values():
                with suppress(OSError):
                    path.unlink()

        unsynced = [*paths.values(), self.volume.files] if durable and drafts else []
        names = (path.name for path in paths.values())
        with self.holds.keep(*names), explaining_os_errors("cannot save a snapshot on this node"):
            try:
                files = await to_completion(asyncio.to_thread(move))
                return await record(files, together(asyncio.to_thread(sync, p) for p in unsynced))
            except BaseException:
                await to_completion(asyncio.to_thread(undo))
                raise

    async def repair(self, snapshot: Snapshot) -> bool:
        """Replaces local files that differ from the store's. Returns whether any did."""
        return any([await self.repair_file(file) for file in snapshot.files.values()])

    async def repair_file(self, file: StoredFile) -> bool:
        with explaining_os_errors(f"cannot repair file {file.id}"):
            return await self._repairs.join(file.id, partial(self._replace_if_damaged, file))

    async def _replace_if_damaged(self, file: StoredFile) -> bool:
        path = self.source.local_path(file)
        if not path.exists():
            return False
        try:
            index = await self.source.index(file)
        except (NotFoundError, CorruptDataError):
            return False  # nothing says that the local copy is bad
        with suppress(CorruptDataError, OSError):
            if (await run_sliced(scan(path, file))).fingerprint == index.fingerprint:
                return False
        with reporting_loss(file):
            # Even a damaged copy stays until a good one is certain.
            for chunk in index.chunks:
                await self.source.read_chunk(chunk)
        logger.warning("File %s is damaged on this node: taking the snapshot store's", file.id)
        await asyncio.to_thread(path.unlink, missing_ok=True)
        await self.source.whole_copy(file)
        return True

    def _local_size(self, file: StoredFile) -> int | None:
        # Every start comes by here, and a cached stat costs far less than a thread hop.
        try:
            return self.source.local_path(file).stat().st_size
        except FileNotFoundError:
            return None

    async def is_available(self, file: StoredFile) -> bool:
        return self._local_size(file) == file.size or await self.source.is_published(file)

    async def attach(
        self,
        file: StoredFile,
        held: AsyncExitStack,
        hint: Hint | None = None,
        *,
        whole: bool = False,
    ) -> Path:
        """Makes the file readable until `held` closes. With `whole`, the path can be cloned."""
        held.enter_context(self.uses.of(file.id))
        with explaining_os_errors(f"cannot read file {file.id}"):
            size = self._local_size(file)
            if size not in (None, file.size) and not await self.repair_file(file):
                raise lost_file(file, "the local one has the wrong size")
            if whole:
                path = await self.source.whole_copy(file)
            else:
                with reporting_loss(file):
                    path = await self._block_storage.attach(file, self.source, hint)
                held.push_async_callback(self._block_storage.release, file)
        if size is None and path == self.source.local_path(file):
            self.uses.changed.set()
        return path

    def require_served(self, image: StoredFile) -> None:
        if image.format not in (EXT4, EXT4_LAYER, self.served_format):
            raise UnsupportedError(
                f"the template's image needs the block storage {image.format}: "
                "set backends.block_storage, or build the template from a plain image"
            )
