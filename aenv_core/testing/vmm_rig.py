"""A VMM with real disks, network and agent, but no server above it. Needs root."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    suppress,
)
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from aenv_core.guest.binary import agent_path
from aenv_core.guest.client import Guest
from aenv_core.guest.session import Connector
from aenv_core.host.cgroups import Cgroup
from aenv_core.images.ext4 import write_ext4
from aenv_core.images.programs import run_program
from aenv_core.images.service import Images
from aenv_core.interfaces.guest import ProcessReader
from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.vmm import BlankVmm, IncrementalMachine, Machine, Vmm, WorkerVmm
from aenv_core.model.guest import Command, Exit
from aenv_core.model.machine import BlankSpec, Disks, MachineSpec, Resources
from aenv_core.model.snapshot import StartSettings
from aenv_core.network.interface import Network
from aenv_core.network.service import open_network
from aenv_core.node_admin import teardown_node
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.volume import Volume

RESOURCES = Resources(cpus=1, memory_mb=512, disk_mb=1024)


@dataclass(frozen=True)
class Saved:
    """The files of a saved machine, and the spec that the machine was started with."""

    of: MachineSpec
    disk: Path
    memory: Mapping[str, Path]


class Rig:
    """Makes disks and network slots for a VMM's machines, and stops the machines afterwards."""

    vmm: Vmm

    def __init__(
        self,
        host: Host,
        volume: Volume,
        network: Network,
        open_vmm: Callable[[], AbstractAsyncContextManager[Vmm]],
    ) -> None:
        self.host = host
        self.volume = volume
        self.network = network
        self.image = volume.files / "image"
        self._open_vmm = open_vmm
        self._opened = AsyncExitStack()
        self._machines: list[Machine] = []
        self._last_memory: dict[str, Mapping[str, Path]] = {}

    async def reopen(
        self, wanted: Collection[str] = (), is_own: Callable[[str], bool] | None = None
    ) -> dict[str, Machine]:
        """Close the VMM, open it again and recover machines, as a restart of the server does."""
        await self._opened.aclose()
        self.vmm = await self._opened.enter_async_context(self._open_vmm())
        if is_own and isinstance(self.vmm, WorkerVmm):
            found = await self.vmm.recover_own(wanted, is_own)
        else:
            found = await self.vmm.recover(wanted)
        self._machines += found.values()
        return found

    async def spec(self, template: Path | None = None, origin: Path | None = None) -> MachineSpec:
        """A new machine's spec, whose private disk is empty or a clone of `origin`."""
        name = secrets.token_hex(8)
        private = self.volume.private / name
        self.volume.clone(origin or self.volume.blank(RESOURCES.disk_mb), private)
        disks = Disks(self.image, template, private)
        return MachineSpec(name, RESOURCES, 512, disks, await self.network.acquire())

    async def start(self, spec: MachineSpec) -> Machine:
        """Start a machine, which `stop_all` will stop."""
        self._machines.append(machine := await self.vmm.start(spec))
        return machine

    async def start_blank(self, spec: MachineSpec) -> Machine:
        """Start a blank that lacks only the spec's image and template."""
        assert isinstance(self.vmm, BlankVmm)
        parts = spec.id, spec.resources, spec.max_processes, spec.disks.private, spec.network
        self._machines.append(machine := await self.vmm.start_blank(BlankSpec(*parts)))
        return machine

    async def template(self, script: str) -> Path:
        """A template disk with what the script changed."""
        spec = await self.spec()
        machine = await self.start(spec)
        await run(machine, script)
        await machine.stop(keep_disk=True)
        return spec.disks.private

    async def stacked(self, spec: MachineSpec, scripts: Sequence[str]) -> MachineSpec:
        """Puts disks on the spec's image. The host runs each script in its disk's empty folder."""
        disks = [self.image]
        for script in scripts:
            (folder := self.volume.private / secrets.token_hex(8)).mkdir(0o755)
            (await run_program("sh", "-ec", f"cd {folder}; {script}")).check("make a layer")
            disks.insert(0, folder.with_suffix(".ext4"))
            await write_ext4(folder, disks[0])
        return replace(spec, disks=replace(spec.disks, image=disks[0], below_image=(*disks[1:],)))

    async def save(self, machine: Machine, spec: MachineSpec, *, memory: bool = True) -> Saved:
        """Freeze and save a machine. The machine stays frozen."""
        folder = self.volume.private / secrets.token_hex(8)
        (folder / "memory").mkdir(parents=True)
        await machine.freeze()
        earlier = self._last_memory.get(spec.id, spec.memory)
        if memory and earlier and isinstance(machine, IncrementalMachine):
            formats = await machine.save_changes(folder / "disk", folder / "memory", earlier)
        else:
            formats = await machine.save(folder / "disk", folder / "memory" if memory else None)
        written = {file.name: file for file in (folder / "memory").iterdir()}
        for file in written.values():
            file.chmod(0o400)
        files = {name: written.get(name) or earlier[name] for name in formats}
        if memory:
            self._last_memory[spec.id] = files
        return Saved(spec, folder / "disk", files)

    async def copy_of(self, saved: Saved, sharing_key: str | None = "rig") -> MachineSpec:
        new = await self.spec(saved.of.disks.template, saved.disk)
        kept = replace(saved.of, memory=saved.memory, sharing_key=sharing_key)
        disks = replace(saved.of.disks, private=new.disks.private)
        return replace(kept, id=new.id, disks=disks, network=new.network)

    def traces(self, spec: MachineSpec) -> list[str]:
        """The cgroups and loop devices that are named after a machine."""
        names = list(Cgroup.of_home(self.host.instance).children())
        for path in Path("/sys/block").glob("loop*/loop/backing_file"):
            with suppress(OSError):  # the device has just gone
                names.append(path.read_text())
        return [name for name in names if spec.id in name]

    async def stop_all(self) -> None:
        machines, self._machines = self._machines, []
        await asyncio.gather(*(machine.stop() for machine in machines))

    async def aclose(self) -> None:
        async with self._opened:
            await self.stop_all()


@asynccontextmanager
async def open_rig(provider: Provider[Any, Host, Vmm], own: BaseModel) -> AsyncIterator[Rig]:
    """`own` is the provider's settings. Leaves nothing behind but what is in the shared cache."""
    settings = Settings()
    home = Path(tempfile.mkdtemp(prefix="aenv-test-", dir="/var/tmp"))
    host = Host(home, settings.cache_path, secrets.token_hex(4), agent_path())
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, home)
        stack.push_async_callback(asyncio.to_thread, teardown_node, settings, host)
        if provider.teardown:
            stack.push_async_callback(asyncio.to_thread, provider.teardown, own, host)
        if provider.setup:
            await asyncio.to_thread(provider.setup, own, host, print)
        volume = Volume(home)
        volume.open()
        images = Images(settings.images, host, [])
        await images.clear_old_folders()
        network = await stack.enter_async_context(open_network(settings, host, "rig", None))
        await network.recover([])
        rig = Rig(host, volume, network, lambda: provider.open(own, host))
        stack.push_async_callback(rig.aclose)
        base = await images.resolve(settings.templates.base_image, None, print)
        await images.write_disk(base, rig.image, print)
        await rig.reopen()
        yield rig


@asynccontextmanager
async def connected(connect: Connector) -> AsyncIterator[Guest]:
    guest = Guest(connect, StartSettings())
    session = asyncio.create_task(guest.channel.session.run())
    try:
        yield guest
    finally:
        session.cancel()
        await asyncio.wait([session])


async def read_to_exit(reader: ProcessReader) -> tuple[bytes, Exit]:
    output = bytearray()
    with closing(reader):
        while not isinstance(event := await reader.read(), Exit):
            output += event.data
    return bytes(output), event


async def shell(guest: Guest, script: str) -> str:
    reader = await guest.processes.start(Command(["bash", "-c", script]))
    output, ending = await read_to_exit(reader)
    assert ending.code == 0, f"{ending}: {output.decode()}"
    return output.decode()


async def run(machine: Machine, script: str) -> str:
    """Run a script as root, in a new session with the agent, and return the output."""
    async with connected(machine.connect) as guest:
        return await shell(guest, script)


async def start_python(machine: Machine, code: str, user: str | None = None) -> int:
    """Start a Python program, and return its pid once the program has printed `ready`."""
    async with connected(machine.connect) as guest:
        reader = await guest.processes.start(Command(["python3", "-u", "-c", code], user=user))
        event = await reader.read()
        if isinstance(event, Exit) or not event.data.startswith(b"ready"):
            raise AssertionError((event, await read_to_exit(reader)))
        return reader.pid
