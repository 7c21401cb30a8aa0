"""The VMM role and its machines for the event loop, over the blocking `Containers`."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from ipaddress import IPv4Address
from itertools import repeat
from pathlib import Path
from typing import Any

from aenv_container.container import Container
from aenv_container.containers import Containers
from aenv_container.criu.self_test import working_criu
from aenv_container.layers import MAX_IMAGE_DISKS, shared_files
from aenv_container.pids import PidBudget, host_pids
from aenv_container.settings import ContainerSettings
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_on_failure
from aenv_core.host.machines import Fleet, ThreadedMachine
from aenv_core.host.mounts import opened_filesystem, trim_filesystem
from aenv_core.host.retries import retry
from aenv_core.host.tasks import Tasks, keep_repeating, to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.vmm import Machine
from aenv_core.model.group import Mount
from aenv_core.model.machine import BlankSpec, Capabilities, MachineSpec, Resources
from aenv_core.model.node import Finding
from aenv_core.model.volume import VolumeDisk

_SMALLEST_HOLE = 64 << 10
_MAINTENANCE_SECONDS = 0.5


class ContainerMachine(ThreadedMachine[Container]):
    def __init__(self, blocking: Container, live: set[Any]) -> None:
        super().__init__(blocking, live)
        self._trimming = asyncio.Lock()

    async def used_disk_bytes(self) -> int:
        disk = await self._do("measure", lambda: os.statvfs(f"/proc/{self.blocking.pid}/root"))
        return (disk.f_blocks - disk.f_bfree) * disk.f_frsize

    async def trim(self) -> None:
        def trim() -> None:
            with opened_filesystem("ext4", self.blocking.device) as root:
                trim_filesystem(root, _SMALLEST_HOLE)

        async with self._trimming:
            await to_completion(self._do("trim", trim))

    async def stop(self, *, keep_disk: bool = False) -> None:
        async with self._trimming:  # after the stop, the device may serve another sandbox's disk
            await super().stop(keep_disk=keep_disk)

    async def give_disks(self, image: Path, template: Path, *below_image: Path) -> None:
        give = self.blocking.give_disks
        assert give
        await self._do("start", lambda: give(shared_files(image, template, below_image)))

    async def save_changes(
        self, disk: Path, memory: Path, earlier: Mapping[str, Path]
    ) -> Mapping[str, str]:
        return await self._do("save", lambda: self.blocking.save(disk, memory, earlier))

    async def resize(self, resources: Resources) -> None:
        await self._do("resize", lambda: self.blocking.resize(resources))

    async def join(self, address: IPv4Address, hostname: str) -> None:
        await self._do("name", lambda: self.blocking.member.join(address, hostname))

    async def mount(self, mount: Mount, holder_disk: Path | None) -> None:
        await self._do("mount in", lambda: self.blocking.member.mount(mount, holder_disk))

    async def unmount(self, path: str) -> None:
        await self._do("unmount in", lambda: self.blocking.member.unmount(path))

    async def mount_volume(self, disk: VolumeDisk) -> None:
        await self._do("mount in", lambda: self.blocking.mount_volume(disk))

    async def flush_volumes(self) -> None:
        await self._do("flush", self.blocking.flush_volumes, even_if_ended=True)

    async def connect(self) -> socket.socket:
        if self.is_gone:
            raise ProcessLookupError("the sandbox has ended")
        connection = self.blocking.open_socket()

        async def connect() -> socket.socket:
            connection.connect(Container.AGENT_ADDRESS)
            return connection

        # Connecting would block while the guest's processes have filled the backlog.
        with closing_on_failure(connection):
            return await retry(connect, repeat(0.01), lambda e: isinstance(e, BlockingIOError))


class ContainerVmm:
    def __init__(self, settings: ContainerSettings, host: Host) -> None:
        """Blocks, since the first start after a boot tests CRIU."""
        found = working_criu(settings, host)
        if isinstance(found, Finding):
            criu, no_memory = None, f"{found.message}; {found.cure}"
        else:
            criu, no_memory = found, None
        self.capabilities = Capabilities(
            no_memory, resizes=True, rewinds_clocks=True, max_image_disks=MAX_IMAGE_DISKS
        )
        self._fleet = Fleet(ContainerMachine)
        self.containers = Containers(host, criu, merge_memory=settings.merge_memory)
        home = Cgroup.of_home(host.instance)
        # Of the home's groups, only the sandboxes' have a limit that could be lowered.
        self._pids = PidBudget(home, lambda: map(home.child, home.children()))
        self._divides_pids = host.worker.is_main
        self._divide_pids()

    def _divide_pids(self) -> None:
        if self._divides_pids:
            self._pids.divide(*host_pids())

    async def start(self, spec: MachineSpec) -> Machine:
        return await self._fleet.start(lambda: self.containers.start(spec))

    async def start_blank(self, spec: BlankSpec) -> Machine:
        return await self._fleet.start(lambda: self.containers.start_blank(spec))

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        return await self.recover_own(wanted, bool)

    async def recover_own(
        self, wanted: Collection[str], is_own: Callable[[str], bool]
    ) -> dict[str, Machine]:
        found = await asyncio.to_thread(self.containers.recover, wanted, is_own)
        return {name: self._fleet.adopt(container) for name, container in found.items()}

    async def aclose(self) -> None:
        """The containers keep running."""
        await self._fleet.aclose()
        await asyncio.to_thread(self.containers.close)

    async def keep_maintaining(self, idle_disk_seconds: float) -> None:
        def maintain() -> None:
            self._divide_pids()
            self.containers.cores.rebalance(_MAINTENANCE_SECONDS)
            self.containers.release_idle(idle_disk_seconds)

        failure = "Cannot rebalance the sandboxes' cores and pids"
        await keep_repeating(lambda: asyncio.to_thread(maintain), _MAINTENANCE_SECONDS, failure)


@asynccontextmanager
async def open_vmm(settings: ContainerSettings, host: Host) -> AsyncIterator[ContainerVmm]:
    tasks = Tasks()
    vmm = await asyncio.to_thread(ContainerVmm, settings, host)
    tasks.spawn(vmm.keep_maintaining(settings.idle_disk_seconds))
    try:
        yield vmm
    finally:
        await tasks.aclose()
        await vmm.aclose()
