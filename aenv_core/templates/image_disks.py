"""Gets a plain image as a stack of disks, of which related images share the lower ones."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, nullcontext
from dataclasses import dataclass
from time import monotonic
from weakref import WeakValueDictionary

from aenv_core.catalog import snapshots as queries
from aenv_core.host.mounts import knows_filesystem
from aenv_core.host.tasks import gather_or_cancel
from aenv_core.images.digests import short
from aenv_core.images.failures import as_image_error
from aenv_core.images.image import Image, Log
from aenv_core.images.layered import Layers
from aenv_core.images.roots import LowerDiskError
from aenv_core.images.runs import Run
from aenv_core.images.scratch import private_folder
from aenv_core.images.unpacking import Unpacker
from aenv_core.model.errors import AenvError
from aenv_core.model.snapshot import EXT4, EXT4_LAYER, StoredFile
from aenv_core.snapshots.service import Draft, SnapshotService

_Getting = asyncio.Task[StoredFile]


@dataclass(eq=False)
class ImageDisks:
    """Keeps a disk for each run of layers. Concurrent pulls make each disk once."""

    _snapshots: SnapshotService
    _max_disks: int
    _build_slot: Callable[[], AbstractAsyncContextManager[None]]

    def __post_init__(self) -> None:
        # Locks, and not shared results: one repository's error is not for the users of another.
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def stack(self, image: Image, log: Log, held: ExitStack) -> list[StoredFile]:
        """The image's disks from the top down, which stay until `held` closes.

        Empty for an image that is not made of plain layers.
        """
        if not isinstance(layers := image.content, Layers) or not layers.layers:
            return []
        if whole := await self._find(image.key, held):
            return [whole]
        # Some hosts of microVMs lack overlayfs, which unpacking onto other disks needs.
        runs = layers.runs(self._max_disks if knows_filesystem("overlay") else 1)
        found = [await self._find(run.key, held) for run in runs]
        if not all(found):
            await self._snapshots.uses.wait_for_room(log)

        async def get(run: Run, file: StoredFile | None, below: Sequence[_Getting]) -> StoredFile:
            if not file:
                async with self._locks.setdefault(run.key, asyncio.Lock()):
                    if not (file := await self._find(run.key, held)):
                        unpacker.start_downloads(run.layers)
                        return await self._make(unpacker, run, [await d for d in below], held)
            await unpacker.require(run.layers)
            for layer in run.layers:
                log(f"Reusing layer {short(layer.digest)}")
            return file

        slot = nullcontext() if all(found) else self._build_slot()
        with as_image_error("write the image's disk"):
            async with slot, layers.unpacker(log) as unpacker:
                disks: list[_Getting] = []
                for run, file in zip(runs, found, strict=True):
                    disks = [asyncio.create_task(get(run, file, disks)), *disks]
                return await gather_or_cancel(disks)

    async def _find(self, key: str, held: ExitStack) -> StoredFile | None:
        snapshots = self._snapshots
        if not (file := await snapshots.catalog.run(queries.find_image, key, snapshots.node)):
            return None
        if await snapshots.is_available(file):
            return self._keep(file, held)
        await snapshots.catalog.run(queries.forget_image, file.id)
        return None

    def _keep(self, file: StoredFile, held: ExitStack) -> StoredFile:
        held.enter_context(self._snapshots.holds.keep(file.id))
        held.enter_context(self._snapshots.uses.of(file.id))
        return file

    async def _make(
        self, unpacker: Unpacker, run: Run, below: Sequence[StoredFile], held: ExitStack
    ) -> StoredFile:
        try:
            return self._keep(await self._write(unpacker, run, below), held)
        except LowerDiskError:
            if not any([await self._snapshots.repair_file(file) for file in below]):
                raise
        return self._keep(await self._write(unpacker, run, below), held)

    async def _write(self, unpacker: Unpacker, run: Run, below: Sequence[StoredFile]) -> StoredFile:
        snapshots, volume, began = self._snapshots, self._snapshots.volume, monotonic()
        async with AsyncExitStack() as stack:
            paths = [await snapshots.attach(file, stack) for file in below]
            # In the volume, since overlayfs cannot write to every file system that a home is on.
            work = await stack.enter_async_context(
                private_folder(volume.private / volume.new_name())
            )
            await unpacker.write_layer_disk(run.layers, paths, work, work / "disk")
            # Unpacking takes a file that it cannot read for one that is missing.
            if failure := snapshots.source.failure(below, began):
                raise AenvError(f"cannot read the image's lower layers: {failure[0]}")
            draft = Draft(work / "disk", EXT4_LAYER if below else EXT4)
            return await snapshots.seal(draft, run.key)
