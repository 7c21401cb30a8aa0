"""The VMM role, over the blocking `Containers`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager

from aenv_container.containers import Containers, remove_all
from aenv_container.criu.trial import working_criu
from aenv_container.machine import ContainerMachine
from aenv_container.pids import PidBudget, host_pids
from aenv_container.settings import ContainerSettings
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.machines import Fleet
from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.vmm import Machine
from aenv_core.model.machine import Capabilities, MachineSpec
from aenv_core.model.node import Finding

_UPKEEP_SECONDS = 0.5

logger = logging.getLogger(__name__)


class ContainerVmm:
    def __init__(self, settings: ContainerSettings, host: Host) -> None:
        """Blocks."""
        found = working_criu(settings, host)
        if isinstance(found, Finding):
            criu, lack = None, f"{found.message}; {found.cure}"
        else:
            criu, lack = found, None
        self.capabilities = Capabilities(lack, resizes=True, rewinds_clocks=True)
        self._fleet = Fleet(ContainerMachine)
        self.containers = Containers(host, criu, merge_memory=settings.merge_memory)
        home = Cgroup.of_home(host.instance)
        # Of the home's groups, only those of sandboxes have a limit that could be lowered.
        self._pids = PidBudget(home, lambda: map(home.child, home.children()))
        self._pids.divide(*host_pids())

    async def start(self, spec: MachineSpec) -> Machine:
        return await self._fleet.start(lambda: self.containers.start(spec))

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        found = await asyncio.to_thread(self.containers.recover, wanted)
        return {name: self._fleet.adopt(container) for name, container in found.items()}

    async def aclose(self) -> None:
        """Its machines run on."""
        await self._fleet.aclose()
        await asyncio.to_thread(self.containers.disks.close_idle, 0)

    async def keep_up(self, idle_disk_seconds: float) -> None:
        def upkeep() -> None:
            self._pids.divide(*host_pids())
            self.containers.cores.rebalance(_UPKEEP_SECONDS)
            self.containers.disks.close_idle(idle_disk_seconds)

        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            try:
                await asyncio.to_thread(upkeep)
            except OSError as error:
                logger.warning("cannot rebalance the sandboxes' cores and pids: %s", error)


@asynccontextmanager
async def open_vmm(settings: ContainerSettings, host: Host) -> AsyncIterator[ContainerVmm]:
    tasks = Tasks()
    vmm = await asyncio.to_thread(ContainerVmm, settings, host)
    tasks.spawn(vmm.keep_up(settings.idle_disk_seconds))
    try:
        yield vmm
    finally:
        await tasks.aclose()
        await vmm.aclose()


def teardown(settings: ContainerSettings, host: Host) -> None:
    remove_all(host)
