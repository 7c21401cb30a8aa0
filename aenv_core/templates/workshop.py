"""What all builds share: images as disks, the step cache, and guests to run steps in."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from aenv_core.catalog import snapshots as queries
from aenv_core.catalog.database import Catalog
from aenv_core.ids import new_id
from aenv_core.images import Image, Images
from aenv_core.model.machine import Resources
from aenv_core.model.snapshot import Snapshot, StoredFile
from aenv_core.sandboxes.admission import Admission
from aenv_core.sandboxes.instance import Instance
from aenv_core.sandboxes.instances import Instances
from aenv_core.sandboxes.scripts import Log
from aenv_core.snapshots.library import Library
from aenv_core.templates.flights import Flights
from aenv_core.templates.steps import Change


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class Workshop:
    def __init__(
        self,
        node: str,
        catalog: Catalog,
        library: Library,
        images: Images,
        instances: Instances,
        admission: Admission,
        parallel: int,
    ) -> None:
        self._node = node
        self._catalog = catalog
        self._library = library
        self.images = images
        self._instances = instances
        self._admission = admission
        self._benches = asyncio.Semaphore(parallel)
        self._pulls: Flights[StoredFile] = Flights()
        self._steps: Flights[Snapshot] = Flights()
        self.vmm = instances.vmm_name

    async def image_disk(self, image: Image, log: Log) -> StoredFile:
        async def find_or_pull() -> StoredFile:
            if file := await self._catalog.run(queries.find_image, image.key):
                if await self._library.is_available(file):
                    return file
                await self._catalog.run(queries.forget_image, image.key)
            draft = self._library.volume.private / new_id()
            try:
                async with self._benches:
                    self._admission.require_disk()
                    await self.images.write_disk(image, draft, log)
                return await self._library.seal(draft, image.key)
            finally:
                await asyncio.to_thread(draft.unlink, missing_ok=True)

        return await self._pulls.join(image.key, find_or_pull)

    async def cached(
        self, owner: str, key: str, make: Callable[[], Awaitable[Snapshot]], log: Log, force: bool
    ) -> Snapshot:
        """The snapshot that this owner has under the key, or else a new one."""

        async def make_and_keep() -> Snapshot:
            snapshot = replace(await make(), id=new_id())
            await self._catalog.run(queries.add_step, owner, self._node, key, snapshot)
            return snapshot

        async def find_or_make() -> Snapshot:
            snapshot = await self._catalog.run(queries.find_step, owner, key)
            if snapshot and all(
                [await self._library.is_available(file) for file in snapshot.files.values()]
            ):
                log("Using the cache")
                return snapshot
            return await make_and_keep()

        if (owner, key, force) in self._steps:
            log("Waiting for the same step in another build")
        return await self._steps.join((owner, key, force), make_and_keep if force else find_or_make)

    @asynccontextmanager
    async def guest(
        self, snapshot: Snapshot, resources: Resources, *, building: bool
    ) -> AsyncIterator[Instance]:
        async with self._benches:
            self._admission.require_disk()
            instance = await self._instances.boot(snapshot, resources, building=building)
            try:
                yield instance
            finally:
                self._instances.end(instance)

    async def apply(self, parent: Snapshot, change: Change, resources: Resources) -> Snapshot:
        """Each step has a guest of its own, so what it leaves running ends with it."""
        if not change.work:
            return replace(parent, start=change.start)
        async with self.guest(parent, resources, building=True) as instance:
            await change.work(instance.guest)
            instance.disconnect()
            await instance.machine.stop(keep_disk=True)
            disk = await self._library.seal(instance.disk)
        return replace(parent, start=change.start, files={**parent.files, "template": disk})
