"""Boots instances, takes them over after a restart, and ends them."""

import asyncio
import errno
import logging
import os
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from aenv_core.catalog.sandboxes import PlacedSandbox
from aenv_core.host.tasks import Tasks
from aenv_core.ids import new_id
from aenv_core.interfaces.vmm import Machine, Vmm
from aenv_core.model.errors import AenvError, DiskFullError, UnsupportedError
from aenv_core.model.machine import Disks, MachineSpec, NetworkSlot, Resources
from aenv_core.model.snapshot import Snapshot
from aenv_core.network import Network
from aenv_core.sandboxes.guest_files import boot_files, boot_variables
from aenv_core.sandboxes.instance import Instance
from aenv_core.snapshots.library import Library
from aenv_core.snapshots.volume import clone

_GREETING_SECONDS = 120
# Ending a machine is mostly waiting for the kernel, so many overlap well.
_PARALLEL_ENDINGS = 16
_MAX_UNFINISHED_ENDINGS = 64
_CLOSING_SECONDS = 20

logger = logging.getLogger(__name__)


class Instances:
    def __init__(
        self, vmm: Vmm, vmm_name: str, network: Network, library: Library, max_processes: int
    ) -> None:
        self._vmm = vmm
        self.vmm_name = vmm_name
        self.network = network
        self._library = library
        self._volume = library.volume
        self._max_processes = max_processes
        self._tasks = Tasks()
        self._starting = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._ending = asyncio.Semaphore(_PARALLEL_ENDINGS)
        self._endings: set[asyncio.Task[None]] = set()
        self._live: set[Instance] = set()

    def live(self) -> list[Instance]:
        return list(self._live)

    async def boot(
        self, snapshot: Snapshot, resources: Resources, *, building: bool = False
    ) -> Instance:
        """A build writes on a clone of the template disk. A sandbox gets a blank one above it."""
        if snapshot.vmm != self.vmm_name:
            raise UnsupportedError(
                f"the template was built for the {snapshot.vmm} backend, and this node runs "
                f"{self.vmm_name}: build it again"
            )
        while len(self._endings) >= _MAX_UNFINISHED_ENDINGS:
            await asyncio.wait(self._endings, return_when=asyncio.FIRST_COMPLETED)
        # A start is never cut short. If its caller leaves, what it made is ended.
        starting = self._tasks.keep(self._start(snapshot, resources, building))
        try:
            instance = await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(self._end_unwanted)
            raise
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                await instance.guest.settle(boot_files(self.network.guest_setup))
        except BaseException as error:
            self.end(instance)
            if isinstance(error, TimeoutError):
                raise AenvError("the sandbox's agent does not answer") from None
            raise
        return instance

    def _end_unwanted(self, starting: asyncio.Task[Instance]) -> None:
        if not starting.cancelled() and not starting.exception():
            self.end(starting.result())

    async def _start(self, snapshot: Snapshot, resources: Resources, building: bool) -> Instance:
        machine_id = new_id()
        async with AsyncExitStack() as held:
            paths = await self._attach(snapshot, held)
            private = self._own_disk(machine_id, held)
            origin = paths.pop("template", None) if building else None
            async with self._starting:
                await asyncio.to_thread(self._make_disk, private, origin, resources.disk_mb)
                slot = await self.network.acquire()
                held.push_async_callback(self.network.release, slot)
                disks = Disks(paths["image"], paths.get("template"), private)
                spec = MachineSpec(machine_id, resources, self._max_processes, disks, slot)
                machine = await self._vmm.start(spec)
            return self._instance(machine_id, machine, snapshot, slot, held)

    async def _attach(self, snapshot: Snapshot, held: AsyncExitStack) -> dict[str, Path]:
        return {role: await self._library.attach(f, held) for role, f in snapshot.files.items()}

    def _own_disk(self, machine_id: str, held: AsyncExitStack) -> Path:
        disk = self._volume.private / machine_id
        held.push_async_callback(asyncio.to_thread, disk.unlink, missing_ok=True)
        return disk

    def _make_disk(self, path: Path, origin: Path | None, size_mb: int) -> None:
        try:
            clone(origin or self._volume.blank(size_mb), path)
        except OSError as error:
            kind = DiskFullError if error.errno == errno.ENOSPC else AenvError
            raise kind(f"cannot make the sandbox's disk: {error.strerror}") from error

    def _instance(
        self,
        machine_id: str,
        machine: Machine,
        snapshot: Snapshot,
        slot: NetworkSlot,
        held: AsyncExitStack,
    ) -> Instance:
        disk = self._volume.private / machine_id
        instance = Instance(machine_id, machine, snapshot, slot, disk, held.pop_all())
        self._live.add(instance)
        env = instance.guest.processes.env
        for name, value in boot_variables(self.network.guest_setup).items():
            env.setdefault(name, value)
        return instance

    async def recover(self, wanted: Sequence[PlacedSandbox]) -> dict[str, Instance]:
        """Take over those that still run, by machine id, and remove all else that is left."""
        machines = await self._vmm.recover([placed.machine_id for placed in wanted])
        alive = [placed for placed in wanted if placed.machine_id in machines]
        slots = await self.network.recover([placed.network_slot for placed in alive])
        found = {}
        for placed in alive:
            machine = machines[placed.machine_id]
            if not (slot := slots.get(placed.network_slot)):
                await machine.stop()
                continue
            async with AsyncExitStack() as held:
                self._own_disk(placed.machine_id, held)
                held.push_async_callback(self.network.release, slot)
                snapshot = await self._library.snapshot(placed.snapshot_id)
                try:
                    await self._attach(snapshot, held)
                except AenvError as error:
                    logger.error("Cannot take over sandbox %s: %s", placed.sandbox.id, error)
                    await machine.stop()
                    continue
                found[placed.machine_id] = self._instance(
                    placed.machine_id, machine, snapshot, slot, held
                )
        await asyncio.to_thread(self._volume.sweep, self._volume.private, found)
        return found

    def end(self, instance: Instance, error: AenvError | None = None) -> None:
        """Calls to it fail from now on. It is stopped and cleared away in the background."""
        self._live.discard(instance)
        instance.disconnect(error)
        ending = self._tasks.spawn(self._release(instance))
        self._endings.add(ending)
        ending.add_done_callback(self._endings.discard)

    async def _release(self, instance: Instance) -> None:
        async with self._ending:
            await instance.release()

    async def wait_for_endings(self) -> None:
        if self._endings:
            await asyncio.wait(self._endings)

    async def aclose(self) -> None:
        await self._tasks.aclose(_CLOSING_SECONDS)
