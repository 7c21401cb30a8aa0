"""The VMM role and its machines for the event loop, over the blocking `Vms` and `Vm`."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from ipaddress import IPv4Address
from pathlib import Path

from aenv_core.host.machines import Fleet, ThreadedMachine
from aenv_core.host.tasks import Tasks, keep_repeating, to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.vmm import Machine
from aenv_core.model.errors import AenvError
from aenv_core.model.group import Mount
from aenv_core.model.machine import Capabilities, MachineSpec
from aenv_core.model.volume import VolumeDisk
from aenv_firecracker import members, trimming
from aenv_firecracker.assets import find_assets
from aenv_firecracker.balloon import CAN_RECLAIM, Reclaimer
from aenv_firecracker.requests import MAX_IMAGE_DISKS
from aenv_firecracker.settings import FirecrackerSettings
from aenv_firecracker.stopped_guests import CHECK_SECONDS, StoppedGuestCheck
from aenv_firecracker.vm import Vm
from aenv_firecracker.vms import Vms


class VmMachine(ThreadedMachine[Vm]):
    async def connect(self) -> socket.socket:
        dialling = asyncio.ensure_future(asyncio.to_thread(self.blocking.control.dial_agent))
        try:
            connection = await asyncio.shield(dialling)
        except asyncio.CancelledError:
            dialling.add_done_callback(_close_late_connection)
            raise
        connection.setblocking(False)
        return connection

    async def used_disk_bytes(self) -> int:
        return await self._do("measure", lambda: trimming.used_disk_bytes(self.blocking))

    async def trim(self) -> None:
        await to_completion(self._do("trim", lambda: trimming.trim(self.blocking)))

    async def join(self, address: IPv4Address, hostname: str) -> None:
        await self._do("name", lambda: members.join(self.blocking, address, hostname))

    async def mount(self, mount: Mount, holder_disk: Path | None) -> None:
        vms = (machine.blocking for machine in self._live)
        holder = next((vm for vm in vms if vm.disk == holder_disk), None)
        if holder_disk and not holder:
            raise AenvError("the volume's holder has ended")
        await self._do("mount in", lambda: members.mount(self.blocking, mount, holder))

    async def unmount(self, path: str) -> None:
        await self._do("unmount in", lambda: members.unmount(self.blocking, path))

    async def mount_volume(self, disk: VolumeDisk) -> None:
        await self._do("mount in", lambda: members.mount_volume(self.blocking, disk))

    async def flush_volumes(self) -> None:
        await self._do("flush", self.blocking.flush_frozen)

    def interrupt(self) -> None:
        self.blocking.jail.kill()

    async def console(self) -> str:
        return self.blocking.read_log().console


def _close_late_connection(dialled: asyncio.Future[socket.socket]) -> None:
    if not dialled.cancelled() and not dialled.exception():
        dialled.result().close()


class FirecrackerVmm:
    def __init__(self, vms: Vms) -> None:
        self._vms = vms
        self.fleet = Fleet(VmMachine)
        self.capabilities = Capabilities(
            maps_memory=True,
            mounts_disks=False,
            template_format=vms.state_format,
            max_image_disks=MAX_IMAGE_DISKS,
        )

    async def start(self, spec: MachineSpec) -> Machine:
        return await self.fleet.start(lambda: self._vms.start(spec))

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        return await self.recover_own(wanted, bool)

    async def recover_own(
        self, wanted: Collection[str], is_own: Callable[[str], bool]
    ) -> dict[str, Machine]:
        found = await asyncio.to_thread(self._vms.recover, wanted, is_own)
        return {name: self.fleet.adopt(vm) for name, vm in found.items()}

    async def visit_every(self, visitor: Reclaimer | StoppedGuestCheck, seconds: float) -> None:
        async def visit() -> None:
            vms = [machine.blocking for machine in self.fleet.live]
            await to_completion(asyncio.to_thread(visitor.visit, vms))

        await keep_repeating(visit, seconds, "Cannot check the running microVMs")


@asynccontextmanager
async def open_vmm(settings: FirecrackerSettings, host: Host) -> AsyncIterator[FirecrackerVmm]:
    vms = await asyncio.to_thread(lambda: Vms(settings, host, find_assets(settings, host)))
    vmm, reclaimer, tasks = FirecrackerVmm(vms), Reclaimer(), Tasks()
    tasks.spawn(vmm.visit_every(StoppedGuestCheck(), CHECK_SECONDS))
    if CAN_RECLAIM:
        tasks.spawn(vmm.visit_every(reclaimer, settings.idle_seconds))
    try:
        yield vmm
    finally:
        reclaimer.closing.set()
        await tasks.aclose()
        await vmm.fleet.aclose()
