"""A host: what it has room for, its place in a cluster, and what a check of it found."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.machine import Cpu, Resources

NOTHING = Resources(0, 0, 0)


@dataclass(frozen=True)
class Placement:
    """A sandbox or a build that needs a node."""

    resources: Resources
    vmm: str | None
    """None if any will do."""
    snapshot_id: str
    """What it starts from. Empty for an image."""
    cpu: Cpu | None = None
    """Where its memory was saved, if it cannot do without that."""


@dataclass(frozen=True)
class NodeReport:
    """A gateway adds its placements in flight to `sandboxes` and `requested`."""

    id: str
    vmm: str
    sandboxes: int
    """Those that have a machine."""
    max_sandboxes: int
    cpus: int
    memory_mb: int
    free_memory_mb: int
    """Really available, less the operator's reserve. Negative once that is eaten into."""
    free_disk_mb: int
    disk_mb: int = 0
    """Zero if unknown."""
    requested: Resources = NOTHING
    """The sum of its sandboxes' limits."""
    busy_cpus: float = 0
    """How many of its CPUs were really in use over the last seconds."""
    cpu: Cpu | None = None
    snapshots: frozenset[str] = frozenset()
    """Those that it has lately made or started from, and so need not fetch."""

    def can_take(self, placement: Placement) -> bool:
        """No scheduler may offer a node that cannot."""
        # Sandboxes seldom use their whole limit, so it is held against total memory, not free.
        return (
            self.sandboxes < self.max_sandboxes
            and self.free_memory_mb > 0
            and self.free_disk_mb > 0
            and self.memory_mb >= placement.resources.memory_mb
            and self.suits(placement)
        )

    def suits(self, placement: Placement) -> bool:
        """Whether its backend and its CPU are right."""
        if placement.vmm not in (None, self.vmm):
            return False
        return not placement.cpu or (self.cpu is not None and self.cpu.restores(placement.cpu))


class NodeMode(StrEnum):
    """What the operator wants of a node."""

    ACTIVE = "active"
    CORDONED = "cordoned"
    """It takes nothing new, and keeps what it has."""
    DRAINING = "draining"
    """It also hands its sandboxes to other nodes."""


class NodeState(StrEnum):
    READY = "ready"
    CORDONED = "cordoned"
    DRAINING = "draining"
    DRAINED = "drained"
    """It holds nothing that the cluster needs."""
    SILENT = "silent"
    """Its server has stopped, or its heartbeats are late."""
    LOST = "lost"


@dataclass(frozen=True)
class NodeStatus:
    report: NodeReport
    state: NodeState
    mode: NodeMode
    address: str
    """Where gateways reach it. Empty outside a cluster."""
    version: str
    seen_at: datetime
    paused: int = 0
    """Its sandboxes that have no machine."""
    builds: int = 0
    problem: str | None = None
    """What holds up its drain."""


@dataclass(frozen=True)
class Finding:
    """One line of `aenv doctor`. A failure stops `aenv serve`."""

    level: Literal["ok", "warning", "failure"]
    message: str
    cure: str | None = None
