"""Sandboxes as callers see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress, Ingress
from aenv_core.model.recipe import FromImage

MAX_FORKS = 100


class SandboxState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


class Tier(StrEnum):
    """How far a paused sandbox has come, nearest first."""

    FROZEN = "frozen"
    LOCAL = "local"
    """On the node's disk, with its memory released."""
    STORE = "store"

    def has_reached(self, other: "Tier") -> bool:
        order = list(Tier)
        return order.index(self) >= order.index(other)


@dataclass(frozen=True)
class Pause:
    tier: Tier
    since: datetime
    keeps_memory: bool = True
    problem: str | None = None
    """Why it has not reached the next tier, or why its last resume failed."""
    expires_at: datetime | None = None
    """When the sandbox ends unless it is resumed."""
    revision: int = 0
    """Counts the changes of the sandbox's record since it was saved."""
    is_displaced: bool = False
    """Nobody asked for it: its node is being drained or stopped. It resumes by itself."""


OnTimeout = Literal["kill", "pause", "pause without memory"]


@dataclass(frozen=True)
class Lifecycle:
    on_timeout: OnTimeout = "kill"
    wakes_on_traffic: bool = False
    retention_seconds: float | None = None
    """How long it may stay paused. None is for ever."""


@dataclass(frozen=True)
class RequestKey:
    """Has a request done only once, whichever server gets it. See `History.receipt`."""

    name: str
    """Each owner has names of its own."""
    request: str
    """A digest of what is asked, to tell a repeat from another request under that name."""


@dataclass(frozen=True)
class SandboxRequest:
    template: str | FromImage
    """A template's id or name, optionally with `:tag` or `:build id`. Or an image."""
    timeout_seconds: float
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    egress: Egress | None = None
    """None takes the rules of the snapshot that it starts from. So it is with `ingress`."""
    cpus: int | None = None
    memory_mb: int | None = None
    lifecycle: Lifecycle = Lifecycle()
    ingress: Ingress | None = None
    disk_mb: int | None = None
    """Only with an image. A template has its own."""
    inherited: tuple[str, ...] = ()
    """Fields of `egress` and `ingress` that are the snapshot's even where those two are given."""
    key: RequestKey | None = None


@dataclass(frozen=True)
class Resumption:
    """None leaves a thing as it is."""

    timeout_seconds: float
    memory: bool = True
    """Without it, a paused sandbox boots from its disk."""
    cpus: int | None = None
    memory_mb: int | None = None
    on_timeout: OnTimeout | None = None


StartedBy = Literal["pool", "restore", "boot"]


@dataclass(frozen=True)
class Sandbox:
    id: str
    owner: str
    node: str
    state: SandboxState
    template_id: str
    """For one that started from an image, this and the name are the image's reference."""
    template_name: str
    build_id: str
    resources: Resources
    labels: Mapping[str, str]
    env: Mapping[str, str]
    egress: Egress
    access_token: str
    started_at: datetime
    expires_at: datetime
    """Counts only while it runs."""
    timeout_seconds: float = 0
    """As asked for at its creation."""
    lifecycle: Lifecycle = Lifecycle()
    started_by: StartedBy = "boot"
    pause: Pause | None = None
    ingress: Ingress = field(default_factory=Ingress)
    traffic_token: str = ""
    """Opens its ports where they are not public, and nothing else."""
    storage_error: str | None = None
    """Why a read of one of its disks, or of its saved memory, has failed."""
    task: str = ""
    """What its record is grouped by: one of its labels, or else its template's name."""

    @property
    def is_displaced(self) -> bool:
        return self.pause is not None and self.pause.is_displaced

    @property
    def deadline(self) -> datetime | None:
        """When its timeout or its retention passes."""
        if self.state == SandboxState.RUNNING:
            return self.expires_at
        return self.pause.expires_at if self.pause else None


EventKind = Literal["started", "paused", "resumed", "rolled back", "ended"]


@dataclass(frozen=True)
class LifecycleEvent:
    kind: EventKind
    sandbox: Sandbox
    at: datetime
    cause: str | None = None
    """Why the sandbox ended."""
