"""The container backend and the agent with no server above them. Needs root."""

import asyncio
import secrets
import shutil
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path

from aenv_container.settings import ContainerSettings
from aenv_container.vmm import ContainerVmm, open_vmm
from aenv_core.guest.binary import agent_path
from aenv_core.guest.client import Guest
from aenv_core.host.files import clone
from aenv_core.images import open_images
from aenv_core.interfaces.provider import Host
from aenv_core.model.guest import Command, Exit
from aenv_core.model.machine import Disks, MachineSpec, Resources
from aenv_core.model.snapshot import StartSettings
from aenv_core.network import Network, open_network
from aenv_core.node import teardown_node
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.volume import Volume

RESOURCES = Resources(cpus=1, memory_mb=512, disk_mb=1024)


@dataclass
class Rig:
    host: Host
    volume: Volume
    network: Network
    vmm: ContainerVmm
    image: Path

    async def spec(self, template=None, origin=None):
        name = secrets.token_hex(8)
        private = self.volume.private / name
        clone(origin or self.volume.blank(RESOURCES.disk_mb), private)
        disks = Disks(self.image, template, private)
        return MachineSpec(name, RESOURCES, 512, disks, await self.network.acquire())

    async def template(self, script):
        """A template disk with what the script changed."""
        spec = await self.spec()
        machine = await self.vmm.start(spec)
        async with connected(machine.connect) as guest:
            await shell(guest, script)
        await machine.stop(keep_disk=True)
        return spec.disks.private


@asynccontextmanager
async def open_rig():
    settings = Settings()
    home = Path(tempfile.mkdtemp(prefix="aenv-test-", dir="/var/tmp")).resolve()
    host = Host(home, settings.cache_path, secrets.token_hex(4), agent_path())
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, home)
        stack.push_async_callback(asyncio.to_thread, teardown_node, settings, host)
        volume = Volume(home)
        volume.open()
        images = await stack.enter_async_context(open_images(settings.images, host, []))
        base = await images.resolve(settings.templates.base_image, None, print)
        await images.write_disk(base, volume.files / "image", print)
        network = await stack.enter_async_context(open_network(settings.network, host))
        await network.recover([])
        vmm = await stack.enter_async_context(open_vmm(ContainerSettings(), host))
        yield Rig(host, volume, network, vmm, volume.files / "image")


@asynccontextmanager
async def connected(connect):
    guest = Guest(connect, StartSettings())
    session = asyncio.create_task(guest.channel.session.run())
    try:
        yield guest
    finally:
        session.cancel()
        await asyncio.wait([session])


async def read_to_exit(reader):
    output = bytearray()
    with closing(reader):
        while not isinstance(event := await reader.read(), Exit):
            output += event.data
    return bytes(output), event


async def shell(guest, script):
    output, ending = await read_to_exit(
        await guest.processes.start(Command(["bash", "-c", script]))
    )
    assert ending.code == 0, output.decode()
    return output.decode()
