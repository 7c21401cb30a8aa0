"""A host: what it has room for, and what a check of it found."""

from dataclasses import dataclass
from typing import Literal

from aenv_core.model.machine import Resources


@dataclass(frozen=True)
class NodeReport:
    id: str
    vmm: str
    sandboxes: int
    max_sandboxes: int
    cpus: int
    memory_mb: int
    free_memory_mb: int
    """Really available, less the operator's reserve. Negative once that is eaten into."""
    free_disk_mb: int


@dataclass(frozen=True)
class Placement:
    """A sandbox that needs a node."""

    resources: Resources
    vmm: str
    snapshot_id: str


@dataclass(frozen=True)
class Finding:
    """One line of `aenv doctor`. A failure stops `aenv serve`."""

    level: Literal["ok", "warning", "failure"]
    message: str
    cure: str | None = None
