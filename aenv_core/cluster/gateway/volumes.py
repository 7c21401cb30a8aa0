"""A cluster's `Volumes`. Only a node can open a volume, so calls for its files go through one."""

import random
from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from dataclasses import dataclass

from aenv_core.catalog import volumes as queries
from aenv_core.cluster.gateway.monitor import NodeMonitor
from aenv_core.cluster.gateway.remote import RemoteNode
from aenv_core.interfaces.volumes import Volumes
from aenv_core.model.errors import UnavailableError
from aenv_core.model.volume import Attributes, Volume, VolumeEntry, VolumeRequest
from aenv_core.volumes.records import VolumeRecords


@dataclass(eq=False, repr=False)
class ClusterVolumes(VolumeRecords):
    _monitor: NodeMonitor

    async def _node_for(self, owner: str, name: str) -> RemoteNode:
        """The node that made the present version if possible, since it has the disk."""
        volume, maker, _ = await self._catalog.run(queries.placed, owner, name)
        queries.require_whole(volume)
        able = [node for node in await self._monitor.available() if node.traits.vmm == volume.vmm]
        if not able:
            raise UnavailableError(f"no node runs {volume.vmm}, which volume {volume.name} needs")
        # The same for every call, so that only one node fetches the disk.
        return random.Random(volume.id).choice([n for n in able if n.name == maker] or able)

    async def create(self, owner: str, request: VolumeRequest) -> Volume:
        node = random.choice(await self._monitor.available())
        return await node.call(Volumes.create, owner, request)

    async def stat(self, owner: str, volume: str, path: str) -> VolumeEntry:
        return await (await self._node_for(owner, volume)).call(Volumes.stat, owner, volume, path)

    async def list_dir(
        self, owner: str, volume: str, path: str, depth: int
    ) -> Sequence[VolumeEntry]:
        node = await self._node_for(owner, volume)
        return await node.call(Volumes.list_dir, owner, volume, path, depth)

    async def read(self, owner: str, volume: str, path: str) -> AsyncGenerator[bytes]:
        return (await self._node_for(owner, volume)).read(Volumes.read, owner, volume, path)

    async def write(
        self,
        owner: str,
        volume: str,
        path: str,
        attributes: Attributes,
        content: AsyncIterable[bytes],
        *,
        force: bool = False,
    ) -> VolumeEntry:
        node = await self._node_for(owner, volume)
        return await node.call(Volumes.write, owner, volume, path, attributes, content, force=force)

    async def make_dir(
        self, owner: str, volume: str, path: str, attributes: Attributes, *, force: bool = False
    ) -> VolumeEntry:
        node = await self._node_for(owner, volume)
        return await node.call(Volumes.make_dir, owner, volume, path, attributes, force=force)

    async def set_attributes(
        self, owner: str, volume: str, path: str, attributes: Attributes
    ) -> VolumeEntry:
        node = await self._node_for(owner, volume)
        return await node.call(Volumes.set_attributes, owner, volume, path, attributes)

    async def remove(self, owner: str, volume: str, path: str) -> None:
        await (await self._node_for(owner, volume)).call(Volumes.remove, owner, volume, path)
