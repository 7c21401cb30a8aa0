"""Copies volumes' versions to the store, and waits for those that another node has yet to copy."""

import asyncio
import logging
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from aenv_core.catalog import volumes as queries
from aenv_core.catalog.manifest import Manifest
from aenv_core.host.tasks import wait_at_most
from aenv_core.model.errors import AenvError, NotFoundError, UnavailableError, UnsupportedError
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.volume import Volume
from aenv_core.peers.calls import Peers
from aenv_core.snapshots.publisher import Publisher
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.work import explaining_os_errors

_RETRY_SECONDS = 10
_ARRIVAL_SECONDS, _POLL_SECONDS = 30, 0.1

logger = logging.getLogger(__name__)


@dataclass(eq=False, repr=False)
class VolumePublisher:
    _snapshots: SnapshotService
    _publisher: Publisher
    _peers: Peers
    _vmm: str

    def __post_init__(self) -> None:
        self._catalog, self._node = self._snapshots.catalog, self._snapshots.node
        self._work = asyncio.Event()
        self._peers.offer("volumes.publish", self._note_work)

    async def _note_work(self) -> None:
        self._work.set()

    async def wake(self) -> None:
        with suppress(UnavailableError):  # the main worker's replacement looks by itself
            await self._peers.on_main("volumes.publish")

    async def run(self) -> None:
        """For the main worker."""
        while True:
            self._work.clear()
            # In a cluster, a gateway changes volumes too, and tells no node.
            looks_again = not await self.flush() or self._catalog.is_shared
            await wait_at_most(self._work, _RETRY_SECONDS if looks_again else None)

    async def flush(self) -> bool:
        """Publish all waiting volumes now. False if one is still only on this node."""
        try:
            waiting = await self._catalog.run(queries.unpublished, self._node)
        except AenvError as error:
            logger.warning("Cannot look for volumes to store: %s", error)
            return False
        return all([await self._try_publish(*each) for each in waiting])

    async def _try_publish(self, volume: Volume, revision: int) -> bool:
        try:
            with (
                self._snapshots.holds.keep(volume.snapshot_id),
                explaining_os_errors("cannot copy the volume to the store"),
            ):
                await self.store(volume)
                version = await self._snapshots.snapshot(volume.snapshot_id)
                manifest = Manifest(volume=volume, snapshot=version, revision=revision)
                if await self._publisher.put_manifest(manifest):
                    await self._catalog.run(queries.mark_published, volume, revision)
        except NotFoundError:
            return False  # the version has been replaced or deleted since
        except AenvError as error:
            logger.warning("Volume %s is only on this node: %s", volume.name, error)
            return False
        return True

    async def store(self, volume: Volume) -> None:
        """Returns once the volume's version is usable on every node."""
        with self._snapshots.holds.keep(volume.snapshot_id):
            await self._publisher.store(volume.snapshot_id)
            await self._catalog.run(queries.mark_stored, volume)

    async def present(self, owner: str, name: str, held: ExitStack) -> tuple[Volume, Snapshot]:
        """A volume and its version, once this node can read that. Held until `held` closes."""
        now = asyncio.get_running_loop().time
        deadline = now() + _ARRIVAL_SECONDS
        while True:
            volume, maker, is_stored = await self._catalog.run(queries.placed, owner, name)
            queries.require_whole(volume)
            if volume.vmm != self._vmm:
                raise UnsupportedError(
                    f"volume {volume.name} was made for the {volume.vmm} backend, "
                    f"and this node runs {self._vmm}"
                )
            if is_stored or maker == self._node:
                version = await self._snapshots.snapshot(volume.snapshot_id)
                held.enter_context(self._snapshots.hold(version))
                return volume, version
            if now() > deadline:
                raise UnavailableError(f"volume {volume.name} is still only on node {maker}")
            await asyncio.sleep(_POLL_SECONDS)
