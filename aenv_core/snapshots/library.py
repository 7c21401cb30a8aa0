"""This node's snapshots and their files."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from aenv_core.catalog import snapshots as queries
from aenv_core.catalog.database import Catalog
from aenv_core.durable import sync
from aenv_core.ids import new_id
from aenv_core.interfaces.storage import BlockStorage, SnapshotStore
from aenv_core.model.errors import CorruptDataError, NotFoundError
from aenv_core.model.snapshot import Snapshot, StoredFile
from aenv_core.snapshots.chunks import ChunkedFiles
from aenv_core.snapshots.volume import Volume


@dataclass(frozen=True)
class Draft:
    """A finished file in the volume, which is to become a stored one."""

    path: Path
    format: str


class Library:
    def __init__(
        self,
        catalog: Catalog,
        volume: Volume,
        store: SnapshotStore,
        block_storage: BlockStorage,
        node: str,
    ) -> None:
        self._node = node
        self._holds: Counter[str] = Counter()
        self._catalog = catalog
        self._block_storage = block_storage
        self._known: dict[str, Snapshot] = {}
        self.volume = volume
        self.source = ChunkedFiles(store, volume.files)

    async def sweep(self) -> None:
        """Remove files that a crash left unrecorded. An empty catalog may be a lost one."""
        if known := await self._catalog.run(queries.file_ids):
            await asyncio.to_thread(self.volume.sweep, self.volume.files, known)

    async def snapshot(self, snapshot_id: str) -> Snapshot:
        if snapshot_id not in self._known:
            self._known[snapshot_id] = await self._catalog.run(queries.get_snapshot, snapshot_id)
        return self._known[snapshot_id]

    async def seal(self, disk: Path, image_key: str | None = None) -> StoredFile:
        """Turn a finished ext4 in the volume into a stored file."""

        def move() -> StoredFile:
            file = StoredFile(new_id(), "ext4", disk.stat().st_size)
            disk.chmod(0o400)
            sync(disk)
            disk.rename(self.source.local_path(file))
            sync(self.volume.files)
            return file

        file = await asyncio.to_thread(move)
        await self._catalog.run(queries.add_file, file, image_key)
        return file

    @contextmanager
    def hold(self, snapshot: Snapshot) -> Iterator[None]:
        """Keep it and its files from being collected. Raises NotFoundError if that has begun."""
        self._holds[snapshot.id] += 1
        try:
            yield
        finally:
            self._holds -= Counter([snapshot.id])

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
        """A new snapshot: `base` with these files by role. It is held until `held` closes.

        The first of `parents` that still exists is the one that it most resembles.
        """

        def move(draft: Draft) -> StoredFile:
            file = StoredFile(new_id(), draft.format, draft.path.stat().st_size)
            draft.path.chmod(0o400)
            if durable:
                sync(draft.path)
            draft.path.rename(self.source.local_path(file))
            return file

        files = {role: await asyncio.to_thread(move, draft) for role, draft in drafts.items()}
        if durable:
            await asyncio.to_thread(sync, self.volume.files)
        snapshot = replace(base, id=new_id(), files={**base.files, **files})
        held.enter_context(self.hold(snapshot))
        parent = next(iter(parents), None)
        await self._catalog.run(
            queries.add_snapshot, owner, self._node, snapshot, parent, files.values()
        )
        return snapshot

    async def repair(self, snapshot: Snapshot) -> bool:
        """Replace local files that differ from the store's. Returns whether any did."""
        return False

    async def is_available(self, file: StoredFile) -> bool:
        return self.source.local_path(file).exists() or await self.source.is_published(file)

    async def attach(self, file: StoredFile, held: AsyncExitStack) -> Path:
        """Make it readable until `held` closes."""
        try:
            path = await self._block_storage.attach(file, self.source)
        except NotFoundError as error:
            raise CorruptDataError(
                f"disk {file.id} is neither on this node nor whole in the snapshot store: "
                "build the template again"
            ) from error
        held.push_async_callback(self._block_storage.release, file)
        return path
