"""Whether this node has room."""

import os

from aenv_core.interfaces.scheduler import Scheduler
from aenv_core.model.errors import CapacityError, DiskFullError, InvalidRequestError
from aenv_core.model.machine import Resources
from aenv_core.model.node import NodeReport, Placement
from aenv_core.model.snapshot import Snapshot
from aenv_core.settings.workloads import MIN_MEMORY_MB, SandboxSettings
from aenv_core.snapshots.volume import Volume

_MAX_CPUS = 1024


def _memory_mb() -> tuple[int, int]:
    """The host's total, and what is available."""
    with open("/proc/meminfo", "rb", buffering=0) as file:
        words = file.read(256).split()
    total, available = (words[words.index(name) + 1] for name in (b"MemTotal:", b"MemAvailable:"))
    return int(total) >> 10, int(available) >> 10


class Admission:
    def __init__(
        self, settings: SandboxSettings, scheduler: Scheduler, volume: Volume, node: str, vmm: str
    ) -> None:
        self._settings = settings
        self._scheduler = scheduler
        self._volume = volume
        self._node = node
        self._vmm = vmm
        self._total_mb = _memory_mb()[0]
        self._cpus = len(os.sched_getaffinity(0))

    def shape(self, base: Resources | None, cpus: int | None, memory_mb: int | None) -> Resources:
        """What a request comes to, on top of its template's resources or the defaults."""
        default = base or self._settings
        cpus = default.cpus if cpus is None else cpus
        memory_mb = default.memory_mb if memory_mb is None else memory_mb
        if not 1 <= cpus <= _MAX_CPUS:
            raise InvalidRequestError(f"the CPU count must be from 1 to {_MAX_CPUS}, not {cpus}")
        if not MIN_MEMORY_MB <= memory_mb <= self._total_mb:
            raise InvalidRequestError(
                f"memory must be from {MIN_MEMORY_MB} MB to this host's {self._total_mb} MB, "
                f"not {memory_mb} MB"
            )
        return Resources(cpus, memory_mb, default.disk_mb)

    def _free_disk_mb(self) -> int:
        return self._volume.free_mb() - self._settings.reserved_disk_mb

    def require_disk(self) -> None:
        if self._free_disk_mb() <= 0:
            raise DiskFullError(self._disk_shortage())

    def _disk_shortage(self) -> str:
        reserve = self._settings.reserved_disk_mb
        return f"the host's disk has no space left above its reserve of {reserve} MB"

    def refusal(self, snapshot: Snapshot, resources: Resources, count: int) -> CapacityError | None:
        """Why one more sandbox does not fit beside `count` others."""
        report = NodeReport(
            id=self._node,
            vmm=self._vmm,
            sandboxes=count,
            max_sandboxes=self._settings.max_count,
            cpus=self._cpus,
            memory_mb=self._total_mb,
            free_memory_mb=_memory_mb()[1] - self._settings.reserved_memory_mb,
            free_disk_mb=self._free_disk_mb(),
        )
        if self._scheduler.rank(Placement(resources, self._vmm, snapshot.id), [report]):
            return None
        if report.free_disk_mb <= 0:
            return CapacityError(self._disk_shortage())
        if report.free_memory_mb <= 0:
            return CapacityError("the host has no memory left above its reserve")
        return CapacityError(f"this node runs {count} sandboxes, and takes no more")
