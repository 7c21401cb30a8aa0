"""Whether this node has room for another machine, or for a save."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from aenv_core.host.cpu import CpuGauge, this_cpu
from aenv_core.host.shared import SharedCounts
from aenv_core.interfaces.scheduler import Scheduler
from aenv_core.machines.cpu_queue import CpuQueue
from aenv_core.machines.node_load import Load, NodeLoad
from aenv_core.model.errors import CapacityError, DiskFullError, InvalidRequestError
from aenv_core.model.machine import Resources
from aenv_core.model.node import NodeReport, Placement
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.worker import ALONE, Worker
from aenv_core.settings.workloads import MIN_DISK_MB, MIN_MEMORY_MB, SandboxSettings
from aenv_core.snapshots.volume import Volume

_MIN_CPUS, _MAX_CPUS = 0.01, 1024  # the kernel takes no quota below a hundredth of its period
_CPUS = os.cpu_count() or 1
_MAX_DISK_MB = 1 << 20
# With more available, stalls come from sandboxes at their own limits, and not from the host's.
_PRESSURE_COUNTS_BELOW = 0.25
# Above the reserve, so that room is made before anything is refused.
_HEADROOM = 0.05


class HostUse:
    """Reads the host's use of memory and CPU from the kernel."""

    def runnable_per_cpu(self) -> float:
        with open("/proc/loadavg", "rb", buffering=0) as file:
            return int(file.read(64).split()[3].partition(b"/")[0]) / _CPUS

    def sizes_mb(self) -> tuple[int, int]:
        """The total, and what is available."""
        with open("/proc/meminfo", "rb", buffering=0) as file:
            words = file.read(256).split()
        total, available = (words[words.index(n) + 1] for n in (b"MemTotal:", b"MemAvailable:"))
        return int(total) >> 10, int(available) >> 10

    def pressure(self) -> float:
        """The percentage of the last 10 seconds in which some task waited for memory."""
        try:
            with open("/proc/pressure/memory", "rb", buffering=0) as file:
                return float(file.read(64).split()[1].removeprefix(b"avg10="))
        except OSError:  # the kernel has no PSI, or has it switched off
            return 0


@dataclass(eq=False, repr=False)
class Admission:
    _settings: SandboxSettings
    _scheduler: Scheduler
    _volume: Volume
    _memory: HostUse
    _node: str
    _vmm: str
    _worker: Worker = ALONE

    def __post_init__(self) -> None:
        self.loads = NodeLoad(self._worker)
        self._writing = SharedCounts(self._worker, "writing", 1)
        self._writing.own[0] = 0
        self._total_mb = self._memory.sizes_mb()[0]
        self._disk_mb = self._volume.total_mb()
        self._gauge = CpuGauge()
        self.cpu_queue = CpuQueue(self._settings, self._memory.runnable_per_cpu)

    @property
    def load(self) -> Load:
        """The node's running, frozen and starting sandboxes. The warm pool is left out."""
        return self.loads.all()

    def shape(
        self,
        base: Resources | None,
        cpus: float | None = None,
        memory_mb: int | None = None,
        disk_mb: int | None = None,
    ) -> Resources:
        """The size that a request asks for, with `base` or the defaults for what it leaves out."""
        default = base or self._settings
        cpus = default.cpus if cpus is None else cpus
        memory_mb = default.memory_mb if memory_mb is None else memory_mb
        if not _MIN_CPUS <= cpus <= _MAX_CPUS:
            raise InvalidRequestError(
                f"the CPU count must be from {_MIN_CPUS} to {_MAX_CPUS}, not {cpus}"
            )
        if not MIN_MEMORY_MB <= memory_mb <= self._total_mb:
            raise InvalidRequestError(
                f"memory must be from {MIN_MEMORY_MB} MB to this host's {self._total_mb} MB, "
                f"not {memory_mb} MB"
            )
        if disk_mb is not None and not MIN_DISK_MB <= disk_mb <= _MAX_DISK_MB:
            raise InvalidRequestError(
                f"the disk must be from {MIN_DISK_MB} to {_MAX_DISK_MB} MB, not {disk_mb} MB"
            )
        return Resources(cpus if cpus % 1 else int(cpus), memory_mb, disk_mb or default.disk_mb)

    def _free_disk_mb(self) -> int:
        return self._volume.free_mb() - self._settings.reserved_disk_mb - self._writing.total(0)

    def require_disk(self, size_mb: int = 0) -> None:
        if self._free_disk_mb() <= size_mb:
            raise DiskFullError(self._disk_shortage())

    @contextmanager
    def writing(self, size_mb: int) -> Iterator[None]:
        """Count this much as taken while it is written. Raises DiskFullError."""
        self.require_disk(size_mb)
        self._writing.own[0] += size_mb
        try:
            yield
        finally:
            self._writing.own[0] -= size_mb

    def _disk_shortage(self) -> str:
        reserve = self._settings.reserved_disk_mb
        return f"the host's disk has no space left above its reserve of {reserve} MB"

    def _is_stalling(self, available_mb: int) -> bool:
        return (
            available_mb < self._total_mb * _PRESSURE_COUNTS_BELOW
            and self._memory.pressure() > self._settings.max_memory_pressure
        )

    def is_short_of_memory(self) -> bool:
        available_mb = self._memory.sizes_mb()[1]
        wanted_mb = self._settings.reserved_memory_mb + self._total_mb * _HEADROOM
        return available_mb < wanted_mb or self._is_stalling(available_mb)

    def require_room_to_grow(self, sizes: Iterable[Resources], present: Load) -> None:
        if refusal := self._overcommitment(self.load + Load.of_all(sizes) - present):
            raise refusal

    def _overcommitment(self, load: Load) -> CapacityError | None:
        if load.promised_mb <= self._total_mb * self._settings.memory_overcommit:
            return None
        return CapacityError(
            f"the sandboxes' memory limits would exceed {self._settings.memory_overcommit:g} "
            "times the host's memory"
        )

    def refusal(self, snapshot: Snapshot, resources: Resources, load: Load) -> CapacityError | None:
        """Why one more machine does not fit, or None if it does. `load` includes that machine."""
        available_mb = self._memory.sizes_mb()[1]
        if refusal := self._overcommitment(load):
            return refusal
        if self._is_stalling(available_mb):
            return CapacityError("the host is under memory pressure")
        report = self.report(load - Load.of(resources), available_mb)
        if self._scheduler.rank(Placement(resources, self._vmm, snapshot.id), [report]):
            return None
        if report.free_disk_mb <= 0:
            return CapacityError(self._disk_shortage())
        if report.free_memory_mb <= 0:
            return CapacityError("the host has no memory left above its reserve")
        return CapacityError(f"this node runs {report.sandboxes} sandboxes, and takes no more")

    def report(self, load: Load, available_mb: int | None = None) -> NodeReport:
        available_mb = self._memory.sizes_mb()[1] if available_mb is None else available_mb
        return NodeReport(
            id=self._node,
            vmm=self._vmm,
            sandboxes=load.machines,
            max_sandboxes=self._settings.max_count,
            cpus=self._gauge.count,
            memory_mb=self._total_mb,
            free_memory_mb=available_mb - self._settings.reserved_memory_mb - load.incoming_mb,
            free_disk_mb=self._free_disk_mb(),
            disk_mb=self._disk_mb,
            requested=Resources(load.cpus, load.promised_mb, load.disk_mb),
            busy_cpus=self._gauge.busy(),
            cpu=this_cpu(),
        )

    def has_disk(self) -> bool:
        return self._free_disk_mb() > 0
