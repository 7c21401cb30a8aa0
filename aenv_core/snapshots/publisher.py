"""Copies ready builds to the snapshot store, in the background."""

import asyncio
import logging
from typing import Literal

from pydantic import BaseModel

from aenv_core.catalog import templates as queries
from aenv_core.catalog.database import Catalog
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import AenvError
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.template import Build
from aenv_core.snapshots.library import Library

_RETRY_SECONDS = 30

logger = logging.getLogger(__name__)


class Manifest(BaseModel):
    """Holds the name and the owner too, so that a store alone can restore a catalog."""

    version: Literal[1] = 1
    build: Build
    snapshot: Snapshot


class Publisher:
    def __init__(self, catalog: Catalog, library: Library, store: SnapshotStore, node: str) -> None:
        self._catalog = catalog
        self._library = library
        self._store = store
        self._node = node
        self._work = asyncio.Event()

    def wake(self) -> None:
        self._work.set()

    async def run(self) -> None:
        while True:
            self._work.clear()
            builds = await self._catalog.run(queries.unpublished, self._node)
            if all([await self._try_publish(build) for build in builds]):
                await self._work.wait()
            else:
                await asyncio.sleep(_RETRY_SECONDS)

    async def publish(self, snapshot: Snapshot, subject: Build | Sandbox) -> None:
        """Returns once it is whole in the store. Raises only AenvError, and is safe to cancel."""
        for file in snapshot.files.values():
            await self._library.source.publish(file)

    async def _try_publish(self, build: Build) -> bool:
        assert build.snapshot_id
        try:
            snapshot = await self._library.snapshot(build.snapshot_id)
            for file in snapshot.files.values():
                await self._library.source.publish(file)
            manifest = Manifest(build=build, snapshot=snapshot).model_dump_json().encode()
            await self._store.put(f"manifests/{build.id}", manifest)
            await self._catalog.run(queries.mark_published, build.id)
        except (AenvError, OSError) as error:
            logger.warning("Template %s is only on this node: %s", build.template.name, error)
            return False
        return True
