"""An instance is a machine with its private disk, its network slot and its agent's session.

An instance has no identity of its own. Its *holder* is a sandbox, the warm pool or a build step.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from aenv_core.guest.client import Guest
from aenv_core.guest.oom import OomKills
from aenv_core.guest.watchdog import until_silent
from aenv_core.host.descriptors import closing_on_failure
from aenv_core.host.tasks import to_completion
from aenv_core.interfaces.vmm import IncrementalMachine, LayeredMachine, Machine, SharingMachine
from aenv_core.interfaces.volumes import VolumeMachine
from aenv_core.machines import volume_disks
from aenv_core.machines.trust import complete_trust, trust_files, trust_variables
from aenv_core.model.errors import (
    AenvError,
    ConflictError,
    DiskFullError,
    InvalidRequestError,
    PermissionDeniedError,
    PortClosedError,
    UnsupportedError,
)
from aenv_core.model.machine import (
    OUT_OF_MEMORY,
    GuestFault,
    NetworkSlot,
    Reading,
    Resources,
    with_console,
)
from aenv_core.model.network import Egress
from aenv_core.model.record import Ending
from aenv_core.model.sandbox import StartedBy
from aenv_core.model.snapshot import Snapshot, StoredFile
from aenv_core.model.traffic import Traffic
from aenv_core.model.volume import VolumeDisk
from aenv_core.network.interface import Network

T = TypeVar("T")

_DIAL_SECONDS = 10
_EXIT_REPORT_SECONDS = 2
_INTERRUPT_AFTER_SECONDS = 10
# A guest that starves its agent must not keep itself from being frozen.
_HOLD_SECONDS = 2
_SAMPLE_SECONDS = 0.5


@dataclass(eq=False, repr=False)
class Instance:
    id: str
    machine: Machine
    snapshot: Snapshot
    reads_from: Collection[StoredFile]
    """The shared files that the machine still reads."""
    _network: Network
    slot: NetworkSlot
    disk: Path
    _held: AsyncExitStack
    _new_guest: Callable[[OomKills], Guest]
    _silence_seconds: float
    since: float
    """When this server started the machine or took it over, by the monotonic clock."""

    def __post_init__(self) -> None:
        self.origin_id = self.snapshot.id
        """The snapshot that the machine started from, even if a later server took it over."""
        self.last_saved = self.snapshot
        """The machine's own part of the latest snapshot with its memory."""
        self.started_by: StartedBy = "restore" if self.snapshot.memory else "boot"
        self.unmounted: Sequence[VolumeDisk] = ()
        """The volumes that the machine lacked when it started."""
        self.is_taken_over = False
        self.is_frozen = False
        self.lost: str | None = None
        """Why the machine ended by itself or became unusable. `ending` is the kind of that."""
        self.ending = Ending.CRASHED
        self.storage_error = self.snapshot.storage_error
        self.trusted = ""
        """`GuestSetup.digest`, once the guest is known to have those certificates."""
        self._egress = Egress()
        self.oom_kills = OomKills(self.measure)
        self.guest = self._new_guest(self.oom_kills)
        """A new client replaces this one after each `freeze` that ends its calls."""
        self._on_lost: Callable[[Ending, str], None] | None = None
        self._on_storage_error: Callable[[str], None] = self.lose
        # Checked once, since `isinstance` is slow for a protocol.
        self._sharing = self.machine if isinstance(self.machine, SharingMachine) else None
        self._is_in_use = True
        self._is_measuring = False
        self._machine_lock = asyncio.Lock()
        self._session: asyncio.Task[None] | None = None
        self._reachable = asyncio.Event()
        self._reachable.set()
        self._watcher = asyncio.create_task(self._watch_machine())

    @property
    def members(self) -> Sequence["Instance"]:
        """As in an `InstanceGroup`."""
        return (self,)

    def watch(
        self,
        on_lost: Callable[[Ending, str], None] | None,
        on_storage_error: Callable[[str], None] | None = None,
    ) -> None:
        """Tell the new holder of faults. Without `on_storage_error`, a failed read is a loss."""
        self._on_lost, self._on_storage_error = on_lost, on_storage_error or self.lose

    async def _watch_machine(self) -> None:
        await self._lose_with_console(await self.machine.wait())

    async def _lose_with_console(self, cause: str) -> None:
        ending = Ending.GUEST_CRASHED if isinstance(cause, GuestFault) else Ending.CRASHED
        ending = Ending.OUT_OF_MEMORY if cause == OUT_OF_MEMORY else ending
        self.lose(with_console(cause, await self.machine.console()), ending)

    async def _watch_agent(self) -> None:
        # Between a freeze and its thaw, a question would start the commands' clock again.
        await until_silent(self.guest, self._silence_seconds, self._reachable.is_set)
        cause = f"its agent has not answered for {self._silence_seconds:g} seconds"
        await self._lose_with_console(GuestFault(cause) if await self._is_running() else cause)

    async def _is_running(self) -> bool:
        """A machine that the host has stopped uses no CPU, even when it is asked for a reading."""
        with suppress(AenvError):
            before = await self.machine.usage()
            with suppress(AenvError):
                await self.measure()
            await asyncio.sleep(_SAMPLE_SECONDS)
            return (await self.machine.usage()).cpu_seconds > before.cpu_seconds
        return False

    def connect(self) -> None:
        """Open the session with the agent, or continue it after a freeze or a restart."""
        if self._is_in_use and not self._session:
            self._session = asyncio.create_task(self._run_session())

    async def _run_session(self) -> None:
        watchdog = asyncio.create_task(self._watch_agent())
        try:
            await self.guest.channel.session.run()
        except AenvError as error:
            self.lose(str(error))
        except OSError as error:
            await asyncio.sleep(_EXIT_REPORT_SECONDS)  # if the machine has ended, it says why
            await self._lose_with_console(f"its agent cannot be reached: {error}")
        finally:
            watchdog.cancel()

    async def _close_session(self) -> None:
        session, self._session = self._session, None
        if session:
            session.cancel()
            await asyncio.wait([session])

    def lose(self, cause: str, ending: Ending = Ending.CRASHED) -> None:
        """Report the instance as unusable to its holder, who then ends it."""
        if self._is_in_use:
            if self.storage_error and self.storage_error not in cause:
                cause = f"{cause}, after a read failed: {self.storage_error}"
            self.lost, self.ending = cause, ending
            if self._on_lost:
                self._on_lost(ending, cause)
            self.abandon(AenvError(f"the sandbox ended: {cause}"))

    def on_read_error(self, cause: str, is_lasting: bool) -> None:
        """A read of one of the files in `reads_from` has failed."""
        if is_lasting:
            self.lose(cause, Ending.STORAGE_ERROR)
        elif not self.storage_error:  # also while the server stops, since the machine runs on
            self.storage_error = cause
            self._on_storage_error(cause)

    async def _call_machine(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make one call to the machine at a time, and none that overlaps its stop."""
        async with self._machine_lock:
            if not self._is_in_use:
                raise AenvError("the sandbox has ended" + (f": {self.lost}" if self.lost else ""))
            return await call()

    async def measure(self) -> Reading | None:
        """None while the machine is frozen or being changed. This works until `release`."""
        is_changing = self._machine_lock.locked() and not self._is_measuring
        if is_changing or self.is_frozen or not self._reachable.is_set():
            return None
        async with self._machine_lock:
            if self.is_frozen:
                return None
            self._is_measuring = True
            try:
                reading = await to_completion(self.machine.measure())
            finally:
                self._is_measuring = False
        self.oom_kills.counts = reading.oom_kills, reading.host_oom_kills
        return reading

    def cpu_wait_seconds(self) -> float:
        return self._sharing.cpu_wait_seconds() if self._sharing else 0

    def favour(self, is_favoured: bool) -> None:
        if self._sharing:
            self._sharing.favour(is_favoured)

    async def read_layers(self, request: bytes) -> bytes:
        if not isinstance(self.machine, LayeredMachine):
            raise UnsupportedError("this backend cannot list a sandbox's changed files")
        return await self._call_machine(partial(self.machine.read_layers, request))

    def _with_volumes(self) -> VolumeMachine:
        if not isinstance(self.machine, VolumeMachine):
            raise UnsupportedError("this backend mounts no volumes")
        return self.machine

    async def mount_volumes(self, disks: Sequence[VolumeDisk]) -> None:
        for disk in disks:
            try:
                await self._call_machine(partial(self._with_volumes().mount_volume, disk))
            except AenvError as error:
                name, path = disk.mount.name, disk.mount.path
                error.args = (f"cannot mount volume {name} at {path}: {error}",)
                raise

    async def copy_volumes(self, targets: Mapping[str, Path]) -> None:
        """Freeze the machine, and clone its writable volumes. This works until `release`."""
        async with self._machine_lock:
            with suppress(AenvError):  # a machine that has ended may have left its disks whole
                await self.machine.freeze()
            await self._with_volumes().flush_volumes()
            await volume_disks.clone_all(volume_disks.beside(self.disk, self.snapshot), targets)

    async def set_egress(self, egress: Egress) -> None:
        await self._network.set_egress(self.slot, egress)
        self.note_egress(egress)

    def note_egress(self, egress: Egress) -> None:
        """Give later commands the variables that these rules need."""
        self._egress = egress
        self.guest.processes.set_base_variables(trust_variables(self._network.guest_setup, egress))

    async def restore_trust(self) -> None:
        """Put the certificates back, or bring them up to date, unless the guest prevents that."""
        setup = self._network.guest_setup
        if (
            self._egress.packages.mode == "off" and not self._egress.header_rules
        ) or not setup.authority:
            return
        with suppress(DiskFullError, InvalidRequestError, PermissionDeniedError, ConflictError):
            if await self.guest.ensure_files(trust_files(setup)):
                await complete_trust(self.guest, setup)
            self.trusted = setup.digest

    async def traffic(self, since: int, *, saves_first: bool) -> tuple[Traffic | None, int]:
        return await self._network.traffic(self.slot, since, saves_first=saves_first)

    async def blocked_targets(self) -> Sequence[str]:
        return await self._network.blocked(self.slot)

    async def resize(self, resources: Resources) -> None:
        await self._call_machine(partial(self.machine.resize, resources))

    async def freeze(self, ending: AenvError | None = None) -> None:
        """Calls to the guest fail with `ending` if it is given, and otherwise wait for `thaw`."""
        self._reachable.clear()
        if self._session:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_SECONDS):
                    await self.guest.hold_clock(ending)
        await self._call_machine(self.machine.freeze)
        self.is_frozen = True
        await self._close_session()

    async def thaw(self) -> None:
        """Also undoes a `freeze` that failed."""
        await self._close_session()
        await self._call_machine(self.machine.thaw)
        self.is_frozen = False
        if not self._is_in_use:
            return
        if self.guest.channel.is_closed:
            self.guest = self._new_guest(self.oom_kills)
            self.note_egress(self._egress)
        else:
            self.guest.release_clock()
        self.connect()
        self._reachable.set()

    async def thaw_or_lose(self) -> None:
        """Thaw the machine of a sandbox that is recorded as running, which must not stay frozen."""
        try:
            await self.thaw()
        except AenvError as error:
            self.lose(f"it cannot be thawed: {error}")

    async def run_briefly(self, seconds: float) -> None:
        """Let the frozen machine run for a moment, with no session."""
        await self._call_machine(self.machine.thaw)
        await asyncio.sleep(seconds)
        await self._call_machine(self.machine.freeze)

    async def flush(self) -> None:
        await self._call_machine(self.machine.flush)

    async def save(
        self, disk: Path, memory: Path | None, earlier: Mapping[str, Path]
    ) -> Mapping[str, str]:
        """See `Machine.save`. A running machine is frozen meanwhile, and its streams go on.

        The clones of writable volumes go `volume_disks.beside` the disk.
        """

        async def save() -> Mapping[str, str]:
            if memory and earlier and isinstance(self.machine, IncrementalMachine):
                formats = await self.machine.save_changes(disk, memory, earlier)
            else:
                formats = await self.machine.save(disk, memory)
            own, saved = (volume_disks.beside(each, self.snapshot) for each in (self.disk, disk))
            await volume_disks.clone_all(own, saved)
            return formats

        if self.is_frozen:
            return await self._call_machine(save)
        await self.flush()
        try:
            await self.freeze()
            return await self._call_machine(save)
        finally:
            await self.thaw_or_lose()

    async def dial(self, port: int, *, loopback: bool = True) -> socket.socket:
        """Connect to a guest's port. With `loopback`, also to one that is bound only there."""
        await self._reachable.wait()
        closed = PortClosedError(f"port {port} is not open in the sandbox")
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                try:
                    return await self._connect(port)
                except ConnectionRefusedError:
                    if not loopback:
                        raise
                    return await self._connect(await self.guest.forward(port))
        except (OSError, PortClosedError):
            raise closed from None

    async def _connect(self, port: int) -> socket.socket:
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        with closing_on_failure(connection):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            address = (str(self.slot.address), port)
            await asyncio.get_running_loop().sock_connect(connection, address)
        return connection

    def abandon(self, error: AenvError | None = None) -> None:
        """Fail all calls to the guest for good, and leave the machine as it is."""
        self._is_in_use = False
        self._watcher.cancel()
        if self._session:
            self._session.cancel()
        self.guest.channel.close(error or AenvError("the sandbox was stopped"))
        self._reachable.set()

    def hand_over(self) -> AsyncExitStack:
        """Leave the machine, and what is returned, to a new instance."""
        self.abandon()
        return self._held.pop_all()

    async def release(self) -> None:
        """Stop the machine, and give back its disk, files and address."""
        self.abandon()
        interrupting = asyncio.get_running_loop().call_later(
            _INTERRUPT_AFTER_SECONDS, self.machine.interrupt
        )
        async with self._machine_lock:
            interrupting.cancel()
            await self.machine.stop()
        # Not reached if the stop fails, since the machine may live on until the next recovery.
        await self._held.aclose()
