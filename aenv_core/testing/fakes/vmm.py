"""A VMM whose machines are Python objects."""

import asyncio
import json
import socket
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path

from aenv_core.interfaces.vmm import Machine
from aenv_core.model.errors import AenvError
from aenv_core.model.group import Mount
from aenv_core.model.machine import (
    BlankSpec,
    Capabilities,
    Disks,
    MachineSpec,
    Reading,
    Resources,
    Usage,
)
from aenv_core.testing.fakes._agent import FakeAgent
from aenv_core.testing.fakes.faults import Faults
from aenv_core.testing.fakes.guest import FakeGuest, read_fake_file, write_fake_file

MEMORY_FORMAT = "fake-memory-1"
_MEMORY_FILE = "memory"
_PROGRAMS = "programs"
_AGENT_BYTES = 1 << 20
_FILE_MODE = 0o100644


def _size_of(files: Mapping[str, bytes]) -> int:
    return sum(map(len, files.values()))


class FakeMachine:
    """A `Machine` with all optional methods. A test may read and change its `guest` at any time."""

    def __init__(self, vmm: "FakeVmm", spec: MachineSpec, *, is_blank: bool = False) -> None:
        self._vmm = vmm
        self.spec = spec
        self.resources = spec.resources
        self.is_blank = is_blank
        self.guest = FakeGuest(ChainMap()) if is_blank else vmm.load_guest(spec)
        self.agent = FakeAgent(self.guest)
        self.is_frozen = self.agent.is_silent = spec.membership is not None
        self.has_connections = False
        """What `usage` says of connections to the outside."""
        self.lost_writes = False
        """What `has_lost_writes` says."""
        self.waited_seconds = 0.0
        """What `cpu_wait_seconds` says."""
        self.is_favoured = False
        self.cause_of_end: str | None = None
        self._ended = asyncio.Event()
        self._exclusive_call: str | None = None

    def die(self, cause: str = "it was made to die") -> None:
        """End the guest. As with a real machine, the rest stays until `stop`."""
        self.cause_of_end = self.cause_of_end or cause
        self.agent.hang_up()
        self._ended.set()

    async def _begin(self, method: str) -> None:
        await self._vmm.faults.before(f"machine.{method}")
        if self.is_blank != (method == "give_disks"):
            self._vmm.misuses.append(f"{method} came at the wrong time for blank {self.spec.id}")
        if self.cause_of_end:
            raise AenvError(f"cannot {method} the sandbox: it has ended")

    @asynccontextmanager
    async def _exclusive(self, method: str) -> AsyncIterator[None]:
        """Around the calls that the core promises not to overlap."""
        if (other := self._exclusive_call) and not other == method == "stop":
            self._vmm.misuses.append(f"{method} overlapped {other} on machine {self.spec.id}")
        self._exclusive_call = method
        try:
            yield
        finally:
            self._exclusive_call = None

    async def _begin_exclusive(self, method: str) -> None:
        async with self._exclusive(method):
            await self._begin(method)

    async def give_disks(self, image: Path, template: Path) -> None:
        await self._begin_exclusive("give_disks")
        self.spec = replace(self.spec, disks=Disks(image, template, self.spec.disks.private))
        self.guest = self._vmm.load_guest(self.spec)
        self.agent, self.is_blank = FakeAgent(self.guest), False

    async def connect(self) -> socket.socket:
        await self._vmm.faults.before("machine.connect", can_fail=False)
        ours, theirs = socket.socketpair()
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self.agent.new_protocol, ours)
            if self.cause_of_end:
                self.agent.hang_up()
                raise ProcessLookupError("the sandbox has ended")
        except BaseException:
            theirs.close()
            raise
        theirs.setblocking(False)
        return theirs

    async def wait(self) -> str:
        await self._ended.wait()
        return self.cause_of_end or ""

    async def console(self) -> str:
        return ""

    def _reading(self) -> Reading:
        memory_bytes = _AGENT_BYTES + _size_of(self.guest.memory)
        disk_bytes, disk_total_bytes = (
            _size_of(self.guest.disk.maps[0]),
            self.resources.disk_mb << 20,
        )
        return Reading(self.guest.last_pid / 1000, memory_bytes, 0, disk_bytes, disk_total_bytes)

    async def usage(self) -> Usage:
        await self._begin("usage")
        reading, has_programs = self._reading(), self.is_frozen and bool(self.guest.programs)
        return Usage(
            reading.cpu_seconds,
            reading.memory_bytes,
            oom_kills=0,
            unsaved_bytes=reading.memory_bytes,
            has_programs=has_programs,
            has_connections=has_programs and self.has_connections,
        )

    async def measure(self) -> Reading:
        await self._begin_exclusive("measure")
        return self._reading()

    async def resize(self, resources: Resources) -> None:
        await self._begin_exclusive("resize")
        if not self._vmm.capabilities.resizes or resources.memory_mb < self.resources.memory_mb:
            self._vmm.misuses.append(f"machine {self.spec.id} was resized to {resources}")
        self.resources = resources

    def cpu_wait_seconds(self) -> float:
        return self.waited_seconds

    def favour(self, is_favoured: bool) -> None:
        self.is_favoured = is_favoured

    async def read_layers(self, request: bytes) -> bytes:
        """Fake files have no times, so all are listed. Originals are not given."""
        await self._begin_exclusive("read_layers")
        own, *lower = self.guest.disk.maps
        kinds = {path: "M" if any(path in each for each in lower) else "A" for path in own}
        entries = (f"{kinds[path]} {_FILE_MODE} {len(own[path])} 1 {path}\0" for path in own)
        return "".join(entries).encode()

    async def has_lost_writes(self) -> bool:
        return self.lost_writes

    async def used_disk_bytes(self) -> int:
        await self._begin("used_disk_bytes")
        return self._reading().disk_bytes

    async def trim(self) -> None:
        await self._begin("trim")

    async def join(self, address: IPv4Address, hostname: str) -> None:
        await self._begin("join")

    async def mount(self, mount: Mount, holder_disk: Path | None) -> None:
        """Fake guests have no mounts, so they share no files."""
        await self._begin("mount")

    async def unmount(self, path: str) -> None:
        await self._begin("unmount")

    async def flush(self) -> None:
        await self._begin_exclusive("flush")

    async def freeze(self) -> None:
        await self._begin_exclusive("freeze")
        self.is_frozen = self.agent.is_silent = True

    async def thaw(self) -> None:
        await self._begin_exclusive("thaw")
        if self.is_frozen:
            self.is_frozen = self.agent.is_silent = False
            self.agent.serve()

    async def save(self, disk: Path, memory: Path | None) -> Mapping[str, str]:
        await self._begin_exclusive("save")
        if not self.is_frozen:
            self._vmm.misuses.append(f"machine {self.spec.id} was saved while it ran")
        write_fake_file(disk, self.guest.disk.maps[0])
        if not memory:
            return {}
        programs = json.dumps([self.guest.last_pid, list(self.guest.programs.items())]).encode()
        write_fake_file(memory / _MEMORY_FILE, {**self.guest.memory, _PROGRAMS: programs})
        return {_MEMORY_FILE: MEMORY_FORMAT}

    async def save_changes(
        self, disk: Path, memory: Path, earlier: Mapping[str, Path]
    ) -> Mapping[str, str]:
        """Keeps the earlier file if no memory has changed."""
        formats = await self.save(disk, memory)
        before, now = earlier.get(_MEMORY_FILE), memory / _MEMORY_FILE
        if before and read_fake_file(before) == read_fake_file(now):
            now.unlink()
        return formats

    def interrupt(self) -> None:
        self.die("it was interrupted")

    async def stop(self, *, keep_disk: bool = False) -> None:
        async with self._exclusive("stop"):
            await self._vmm.faults.before("machine.stop")
        if keep_disk and self.spec.id in self._vmm.machines:
            write_fake_file(self.spec.disks.private, self.guest.disk.maps[0])
        self.die("it was stopped")
        self._vmm.machines.pop(self.spec.id, None)


class FakeVmm:
    """A `Vmm`. Give the same object to a node after its restart, which then finds the machines.

    Disks and saved memory are small files that only this VMM can read: see `write_fake_file`.
    """

    def __init__(
        self, faults: Faults | None = None, capabilities: Capabilities | None = None
    ) -> None:
        self.faults = faults or Faults()
        self.capabilities = capabilities or Capabilities(resizes=True, mounts_disks=False)
        self.machines: dict[str, FakeMachine] = {}
        """By id, from their start until their stop."""
        self.misuses: list[str] = []
        """How callers have broken the rules of `Vmm` and `Machine`."""
        self._last_in_slot: dict[int, str] = {}

    def load_guest(self, spec: MachineSpec) -> FakeGuest:
        layers = spec.disks.private, spec.disks.template, spec.disks.image
        guest = FakeGuest(ChainMap(*(read_fake_file(path) for path in layers if path)))
        if spec.memory:
            guest.memory = read_fake_file(spec.memory[_MEMORY_FILE])
            guest.last_pid, programs = json.loads(guest.memory.pop(_PROGRAMS))
            guest.programs = dict(programs)
        return guest

    async def start(self, spec: MachineSpec) -> FakeMachine:
        return await self._start(spec, is_blank=False)

    async def start_blank(self, spec: BlankSpec) -> FakeMachine:
        disks = Disks(spec.private, None, spec.private)
        whole = MachineSpec(spec.id, spec.resources, spec.max_processes, disks, spec.network)
        return await self._start(whole, is_blank=True)

    async def _start(self, spec: MachineSpec, *, is_blank: bool) -> FakeMachine:
        await self.faults.before("vmm.start")
        if (other := self._last_in_slot.get(spec.network.index)) in self.machines:
            self.misuses.append(f"machine {spec.id} got the network slot of {other}")
        self._last_in_slot[spec.network.index] = spec.id
        machine = self.machines[spec.id] = FakeMachine(self, spec, is_blank=is_blank)
        return machine

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        return await self.recover_own(wanted, bool)

    async def recover_own(
        self, wanted: Collection[str], is_own: Callable[[str], bool]
    ) -> dict[str, Machine]:
        await self.faults.before("vmm.recover")
        for machine_id, machine in list(self.machines.items()):
            if is_own(machine_id) and (machine.cause_of_end or machine_id not in wanted):
                self.machines.pop(machine_id).die("it was stopped")
        return {name: machine for name, machine in self.machines.items() if name in wanted}
