"""Starts and ends instances. `start_ready` is for sandboxes, and `start` also for builds."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

from aenv_core.clock import Clock
from aenv_core.guest.budget import OutputBudget
from aenv_core.guest.client import Guest
from aenv_core.guest.scripts import start_template
from aenv_core.host.cpu import this_cpu
from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.vmm import BlankMachine, BlankVmm, Machine, Vmm
from aenv_core.machines import volume_disks
from aenv_core.machines.boot_files import boot_files
from aenv_core.machines.group import InstanceGroup, Machines, all_finished
from aenv_core.machines.instance import Instance
from aenv_core.machines.node_load import Load
from aenv_core.machines.trust import complete_trust
from aenv_core.model.errors import (
    AenvError,
    CapacityError,
    DiskFullError,
    InvalidRequestError,
    UnavailableError,
    UnsupportedError,
)
from aenv_core.model.machine import (
    BlankSpec,
    Disks,
    MachineSpec,
    Membership,
    NetworkSlot,
    Resources,
)
from aenv_core.model.network import Egress
from aenv_core.model.snapshot import (
    IMAGE,
    MEMORY,
    PRIVATE,
    STARTED,
    TEMPLATE,
    Snapshot,
    StartSettings,
    StoredFile,
    image_role,
    role_kind,
)
from aenv_core.network.interface import Network
from aenv_core.peers.calls import Peers
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.work import explaining_os_errors

M = TypeVar("M", Instance, InstanceGroup)

_GREETING_SECONDS = 120
# Ending a machine is mostly waiting for the kernel, so many overlap well.
_PARALLEL_ENDINGS = 16
_MAX_UNFINISHED_ENDINGS = 64
_CLOSING_SECONDS = 20
_MAX_CHECKED_TEMPLATES = 100_000

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartTerms:
    """What a start needs to know of the sandbox that it is for."""

    egress: Egress | None = None
    check: Callable[[], None] | None = None
    """Can raise at the last moment before the guest runs."""
    sharing_key: str | None = None
    """See `MachineSpec`."""


NO_TERMS = StartTerms()


@dataclass(frozen=True)
class StartingDisks:
    """The files of a machine that is about to start. Its instance takes over what `held` holds."""

    machine_id: str
    snapshot: Snapshot
    resources: Resources
    paths: dict[str, Path]
    private: Path
    held: AsyncExitStack
    turns: asyncio.Semaphore
    attached_at: float


def _below_image(paths: dict[str, Path]) -> tuple[Path, ...]:
    count = sum(role_kind(role) == IMAGE for role in paths)
    return tuple(paths[image_role(depth)] for depth in range(1, count))


@dataclass(eq=False, repr=False)
class Instances:
    _settings: Settings
    vmm: Vmm
    vmm_name: str
    network: Network
    snapshots: SnapshotService
    _clock: Clock
    peers: Peers = field(default_factory=Peers)

    def __post_init__(self) -> None:
        self.capabilities = self.vmm.capabilities
        self._volume = self.snapshots.volume
        self._budget = OutputBudget()
        self._tasks = Tasks()
        self._starting = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        # Separate, so that a store which stalls holds up no start from local files.
        self._starting_on_demand = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._ending = asyncio.Semaphore(_PARALLEL_ENDINGS)
        self._endings: set[asyncio.Task[None]] = set()
        self._live: set[Instance] = set()
        self._checked_templates: set[tuple[StoredFile, ...]] = set()
        """The files of templates whose `/etc/resolv.conf` and the like were found to be right."""
        self.blank = Snapshot("", {}, StartSettings(), self.vmm_name)
        """Starts an instance that has no template yet, if the VMM is a `BlankVmm`."""
        self._blank_vmm = self.vmm if isinstance(self.vmm, BlankVmm) else None
        self.unrestorable: set[str] = set()
        """Warm templates whose memory failed to restore on this node, though their disks boot."""
        self.snapshots.source.watch_failures(self._spread_failure)

    def _spread_failure(self, file: StoredFile, cause: str, is_lasting: bool) -> None:
        # Instances share the file's device and cache, so any of them may have made the read.
        for instance in [each for each in self._live if file in each.reads_from]:
            instance.on_read_error(cause, is_lasting)

    def live(self) -> list[Instance]:
        return list(self._live)

    def prepare_to_stop(self) -> None:
        """The server is stopping: keep the output of each command whose reader now leaves."""
        for instance in self._live:
            instance.guest.prepare_to_stop()

    def load_of_start(self, snapshot: Snapshot, resources: Resources) -> Load:
        """A VMM that does not map saved memory copies all of it in as the machine starts."""
        if self.capabilities.maps_memory:
            return Load.of(resources)
        saved_mb = sum(file.size for file in snapshot.memory.values()) >> 20
        return Load.of(resources) + Load(incoming_mb=min(saved_mb, resources.memory_mb))

    def restorable(self, snapshot: Snapshot, resources: Resources) -> Snapshot:
        """The snapshot, or a warm template's disks alone if its memory does not suit this start."""
        saved = snapshot.resources
        if snapshot.is_warm_template:
            can_restore = saved == resources and not self.capabilities.cannot_save_memory
            is_foreign = snapshot.cpu and not this_cpu().restores(snapshot.cpu)
            return snapshot if can_restore and not is_foreign else snapshot.without_memory()
        if saved and saved != resources:
            raise InvalidRequestError(
                f"the snapshot holds the memory of a sandbox with {saved.cpus} CPUs and "
                f"{saved.memory_mb} MB, and starts only at that size"
            )
        return snapshot

    async def start_ready(
        self,
        snapshot: Snapshot,
        resources: Resources,
        terms: StartTerms = NO_TERMS,
        blank: Instance | None = None,
    ) -> Instance:
        """`start`, and after a boot also run the template's start and ready commands.

        A warm template whose memory does not restore is booted. A sandbox's snapshot never is.
        """

        async def start(snapshot: Snapshot) -> Instance:
            instance = await self.start(snapshot, resources, terms, blank=blank)
            try:
                if not snapshot.memory:
                    seconds = self._settings.templates.ready_timeout_seconds
                    await start_template(instance.guest, snapshot.start, seconds)
            except BaseException:
                self.end(instance)
                raise
            return instance

        if snapshot is self.blank:
            return await self.uninterrupted(partial(self._start_blank, resources))
        if not snapshot.is_warm_template:
            return await start(snapshot)
        if snapshot.id not in self.unrestorable:
            try:
                return await start(snapshot)
            except (CapacityError, DiskFullError, UnavailableError):
                raise
            except AenvError as error:
                logger.warning(
                    "Booting template snapshot %s, which does not restore: %s", snapshot.id, error
                )
        instance = await start(snapshot.without_memory())
        self.unrestorable.add(snapshot.id)  # only a boot that works shows the memory to be at fault
        return instance

    async def start(
        self,
        snapshot: Snapshot,
        resources: Resources,
        terms: StartTerms = NO_TERMS,
        *,
        building: bool = False,
        blank: Instance | None = None,
    ) -> Instance:
        """Restore the snapshot's memory, or else boot it. Returns once the agent has answered.

        With `building`, the guest writes to a clone of the snapshot's top disk.
        A `blank` that this makes no use of is still the caller's to end.
        """

        async def prepare_and_launch() -> Instance:
            async with AsyncExitStack() as held:
                if blank and (filled := await self._fill(blank, snapshot, held)):
                    return filled
                disks = await self.prepare(snapshot, resources, held, building=building)
                return await self.launch(disks, terms)

        async def start_and_greet() -> Instance:
            instance = await self.uninterrupted(prepare_and_launch)
            try:
                await self.greet(instance)
            except BaseException:
                self.end(instance)
                raise
            return instance

        return await self.repairing(snapshot, start_and_greet)

    def suits_blank(self, snapshot: Snapshot) -> bool:
        roles = snapshot.files.keys() - snapshot.volume_roles(read_only=True)
        return bool(self._blank_vmm) and {*map(role_kind, roles)} == {IMAGE, TEMPLATE}

    async def _start_blank(self, resources: Resources) -> Instance:
        assert self._blank_vmm
        machine_id, limit = self._volume.new_name(), self._settings.sandboxes.max_processes
        async with AsyncExitStack() as held, self._starting:
            private = self.hold_disk(machine_id, held)
            await asyncio.to_thread(self._make_disk, private, None, resources.disk_mb)
            slot = await self.network.acquire()
            held.push_async_callback(self.network.release, slot)
            spec = BlankSpec(machine_id, resources, limit, private, slot)
            machine = await self._blank_vmm.start_blank(spec)
            return self.assemble(machine_id, machine, self.blank, slot, held)

    async def _fill(
        self, blank: Instance, snapshot: Snapshot, held: AsyncExitStack
    ) -> Instance | None:
        """Give a blank the snapshot's disks. After a failure, an ordinary start finds the cause."""
        if blank not in self._live:  # this is a second try
            return None
        self._live.remove(blank)
        try:
            async with AsyncExitStack() as attached:
                paths, began = await self._attach(snapshot, attached, False), time.monotonic()
                await blank.mount_volumes(volume_disks.disks_of(snapshot, paths))
                disks = paths[IMAGE], paths[TEMPLATE], *_below_image(paths)
                await cast(BlankMachine, blank.machine).give_disks(*disks)
                held.push_async_exit(attached.pop_all())
        except BaseException as error:
            self.end(blank)
            if not isinstance(error, AenvError):
                raise
            logger.info("A blank machine cannot be used: %s", error)
            return None
        held.push_async_exit(blank.hand_over())
        instance = self.assemble(blank.id, blank.machine, snapshot, blank.slot, held)
        instance.started_by = "pool"
        if failure := self.snapshots.source.failure(instance.reads_from, began):
            instance.on_read_error(*failure)
        return instance

    async def repairing(self, snapshot: Snapshot, start: Callable[[], Awaitable[M]]) -> M:
        """Call `start`, and once more if that fails and a damaged file could be replaced."""
        if snapshot.vmm != self.vmm_name:
            raise UnsupportedError(
                f"the template was built for the {snapshot.vmm} backend, and this node runs "
                f"{self.vmm_name}: build it again"
            )
        for image in snapshot.files_of(IMAGE).values():
            self.snapshots.require_served(image)
        began = time.monotonic()
        with self.snapshots.hold(snapshot):
            try:
                return await start()
            except (CapacityError, DiskFullError, UnavailableError, UnsupportedError):
                raise
            except AenvError as error:  # a damaged disk, for one, shows only as a mount that fails
                if not await self.snapshots.repair(snapshot):
                    failure = self.snapshots.source.failure(snapshot.files.values(), began)
                    if failure and not failure[1] and failure[0] not in str(error):
                        raise AenvError(f"the sandbox cannot start: {failure[0]}") from error
                    raise
            return await start()

    async def uninterrupted(self, start: Callable[[], Coroutine[Any, Any, M]]) -> M:
        """A start is never cut short. If its caller leaves, what it made is ended."""
        while len(self._endings) >= _MAX_UNFINISHED_ENDINGS:
            await asyncio.wait(self._endings, return_when=asyncio.FIRST_COMPLETED)
        starting = self._tasks.keep(start())
        try:
            return await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(self._end_unwanted)
            raise

    def _end_unwanted(self, starting: asyncio.Task[M]) -> None:
        if not starting.cancelled() and not starting.exception():
            self.end(starting.result())

    async def greet(self, instance: Instance) -> None:
        """Wait for the agent. Write `/etc/resolv.conf` and the like, unless they are a user's."""
        instance.connect()
        await instance.mount_volumes(instance.unmounted)
        guest, snapshot, setup = instance.guest, instance.snapshot, self.network.guest_setup
        is_saved_sandbox = snapshot.memory and not snapshot.is_warm_template
        files = tuple(snapshot.files.values())
        try:
            async with asyncio.timeout(_GREETING_SECONDS):
                if instance.unmounted or not snapshot.volumes_in_memory:
                    await volume_disks.require_apart_in_guest(guest.files, snapshot.volumes)
                is_trusting = is_saved_sandbox and snapshot.trusted == setup.digest
                if is_trusting or files in self._checked_templates:
                    await guest.ping()
                elif is_saved_sandbox:
                    await guest.ping()
                    return await instance.restore_trust()
                elif await guest.ensure_files(boot_files(setup)):
                    await complete_trust(guest, setup)
                elif PRIVATE not in snapshot.files:  # which may hold the remains of an upload
                    if len(self._checked_templates) >= _MAX_CHECKED_TEMPLATES:
                        self._checked_templates.clear()
                    self._checked_templates.add(files)
        except TimeoutError:
            raise AenvError("the sandbox's agent does not answer") from None
        instance.trusted = setup.digest
        return None

    async def prepare(
        self,
        snapshot: Snapshot,
        resources: Resources,
        held: AsyncExitStack,
        *,
        building: bool = False,
    ) -> StartingDisks:
        """Attach the snapshot's files, and clone the private disk."""
        machine_id, source = self._volume.new_name(), self.snapshots.source
        paths = await self._attach(snapshot, held, building)
        attached_at = time.monotonic()
        is_local = all(paths[role] == source.local_path(f) for role, f in snapshot.files.items())
        turns = self._starting if is_local else self._starting_on_demand
        private = self.hold_disk(machine_id, held)
        origin = paths.get(STARTED) or paths.get(PRIVATE)
        if building and not origin:
            origin = paths.pop(TEMPLATE, None)
        await asyncio.to_thread(self._make_disk, private, origin, resources.disk_mb)
        writable = volume_disks.hold_writable(private, snapshot, held)
        await volume_disks.clone_all(paths, writable)
        paths |= writable
        return StartingDisks(
            machine_id, snapshot, resources, paths, private, held, turns, attached_at
        )

    async def launch(
        self,
        ready: StartingDisks,
        terms: StartTerms,
        membership: Membership | None = None,
    ) -> Instance:
        """Take a network slot, and have the VMM start the machine."""
        snapshot, paths, source = ready.snapshot, ready.paths, self.snapshots.source
        async with ready.turns:
            slot = await self.network.acquire()
            ready.held.push_async_callback(self.network.release, slot)
            if terms.egress:  # before restored processes can send anything
                await self.network.set_egress(slot, terms.egress)
            spec = MachineSpec(
                ready.machine_id,
                ready.resources,
                self._settings.sandboxes.max_processes,
                Disks(paths[IMAGE], paths.get(TEMPLATE), ready.private, _below_image(paths)),
                slot,
                {name: paths[MEMORY + name] for name in snapshot.memory},
                membership,
                terms.sharing_key,
                volume_disks.disks_of(snapshot, paths),
            )
            if terms.check:
                terms.check()
            started_at = time.monotonic()
            machine = await self.vmm.start(spec)
        instance = self.assemble(ready.machine_id, machine, snapshot, slot, ready.held)
        instance.is_frozen = membership is not None
        instance.unmounted = volume_disks.unmounted(snapshot, paths)
        instance.note_egress(terms.egress or Egress())
        # A read may have failed before the instance existed, since a guest runs during its start.
        failure = source.failure(instance.reads_from, ready.attached_at)
        if failure and (failure[1] or source.failure(instance.reads_from, started_at)):
            instance.on_read_error(*failure)
        return instance

    async def _attach(
        self, snapshot: Snapshot, held: AsyncExitStack, building: bool
    ) -> dict[str, Path]:
        snapshots = self.snapshots
        held.enter_context(snapshots.hold(snapshot))
        cloned = {PRIVATE, STARTED}
        if building and not cloned & snapshot.files.keys():
            cloned.add(TEMPLATE)
        cloned |= snapshot.volume_roles(read_only=False)
        paths = {}
        for role, file in snapshot.files.items():
            hint = None if building else snapshots.hints.of(snapshot, role)
            paths[role] = await snapshots.attach(file, held, hint, whole=role in cloned)
        return paths

    def files_in_use(self, snapshot: Snapshot) -> list[StoredFile]:
        """The files that a machine goes on reading after its start."""
        disks = [*snapshot.files_of(IMAGE, TEMPLATE).values()]
        disks += [snapshot.files[role] for role in snapshot.volume_roles(read_only=True)]
        return [*disks, *(snapshot.memory.values() if self.capabilities.maps_memory else ())]

    def hold_disk(self, machine_id: str, held: AsyncExitStack) -> Path:
        """The path of the machine's private disk, which is deleted when `held` closes."""
        disk = self._volume.private / machine_id
        held.push_async_callback(asyncio.to_thread, disk.unlink, missing_ok=True)
        return disk

    def _make_disk(self, path: Path, origin: Path | None, size_mb: int) -> None:
        with explaining_os_errors("cannot make the sandbox's disk"):
            self._volume.clone(origin or self._volume.blank(size_mb), path)

    def assemble(
        self,
        machine_id: str,
        machine: Machine,
        snapshot: Snapshot,
        slot: NetworkSlot,
        held: AsyncExitStack,
    ) -> Instance:
        """Make an instance of a machine. The instance takes over all that `held` holds."""
        new_guest = partial(Guest, machine.connect, snapshot.start, self._budget)
        instance = Instance(
            machine_id,
            machine,
            snapshot,
            self.files_in_use(snapshot),
            self.network,
            slot,
            self._volume.private / machine_id,
            held.pop_all(),
            new_guest,
            self._settings.sandboxes.agent_timeout_seconds,
            self._clock.monotonic(),
        )
        self._live.add(instance)
        return instance

    def end(
        self,
        instance: Machines,
        error: AenvError | None = None,
        after: asyncio.Task[None] | None = None,
    ) -> asyncio.Task[None]:
        """Fail the guest's calls with `error` now. The task stops the machine, after `after`."""
        self._live.difference_update(instance.members)
        instance.abandon(error)
        ending = self._tasks.spawn(self._release(instance, after))
        self._endings.add(ending)
        ending.add_done_callback(self._endings.discard)
        return ending

    def end_if_unused(self, blank: Instance) -> None:
        if blank in self._live:
            self.end(blank)

    async def _release(self, instance: Machines, after: asyncio.Task[None] | None) -> None:
        if after:
            await asyncio.wait([after])
        async with self._ending:
            await all_finished(member.release() for member in instance.members)

    async def wait_for_endings(self) -> None:
        if self._endings:
            await asyncio.wait(self._endings)

    async def aclose(self) -> None:
        await self._tasks.aclose(_CLOSING_SECONDS)
