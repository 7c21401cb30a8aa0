"""The VMM role, over the blocking `Vms`."""

import asyncio
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from aenv_core.host.machines import Fleet
from aenv_core.host.tasks import Tasks, to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.vmm import Machine
from aenv_core.model.machine import Capabilities, MachineSpec
from aenv_firecracker.assets import find_assets
from aenv_firecracker.balloon import CAN_RECLAIM, Reclaimer
from aenv_firecracker.deaths import LOOK_SECONDS, DeathWatch
from aenv_firecracker.machine import VmMachine
from aenv_firecracker.settings import FirecrackerSettings
from aenv_firecracker.vms import Vms, remove_all


class FirecrackerVmm:
    def __init__(self, vms: Vms) -> None:
        self._vms = vms
        self.fleet = Fleet(VmMachine)
        self.capabilities = Capabilities(
            maps_memory=True, mounts_disks=False, template_format=vms.state_format
        )

    async def start(self, spec: MachineSpec) -> Machine:
        return await self.fleet.start(lambda: self._vms.start(spec))

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        found = await asyncio.to_thread(self._vms.recover, wanted)
        return {name: self.fleet.adopt(vm) for name, vm in found.items()}

    async def keep_visiting(self, visitor: Reclaimer | DeathWatch, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            vms = [machine.blocking for machine in self.fleet.live]
            await to_completion(asyncio.to_thread(visitor.visit, vms))


@asynccontextmanager
async def open_vmm(settings: FirecrackerSettings, host: Host) -> AsyncIterator[FirecrackerVmm]:
    vms = await asyncio.to_thread(lambda: Vms(settings, host, find_assets(settings, host)))
    vmm, reclaimer, tasks = FirecrackerVmm(vms), Reclaimer(), Tasks()
    tasks.spawn(vmm.keep_visiting(DeathWatch(), LOOK_SECONDS))
    if CAN_RECLAIM:
        tasks.spawn(vmm.keep_visiting(reclaimer, settings.idle_seconds))
    try:
        yield vmm
    finally:
        reclaimer.closing.set()
        await tasks.aclose()
        await vmm.fleet.aclose()


def teardown(settings: FirecrackerSettings, host: Host) -> None:
    remove_all(host)
