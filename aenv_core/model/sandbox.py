"""Sandboxes as callers see them. `interfaces.platform` defines the terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.episode import Phase
from aenv_core.model.group import Group, GroupRequest, member_id, member_sizes, member_token
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress, Ingress
from aenv_core.model.packages import Packages
from aenv_core.model.recipe import FromImage
from aenv_core.model.volume import MountRequest, VolumeMount

MAX_FORKS = 100


class SandboxState(StrEnum):
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


class Tier(StrEnum):
    """Where a paused sandbox's state is kept. A pause passes through the tiers in this order."""

    FROZEN = "frozen"
    """The state is in a frozen machine, which still holds its memory."""
    LOCAL = "local"
    """The state is in files on the node's disk, and the machine has been stopped."""
    STORE = "store"
    """The state is also in the snapshot store, so it outlasts the node."""

    def has_reached(self, other: "Tier") -> bool:
        order = list(Tier)
        return order.index(self) >= order.index(other)


@dataclass(frozen=True)
class Pause:
    tier: Tier
    since: datetime
    keeps_memory: bool = True
    problem: str | None = None
    """Why the sandbox has not reached the next tier, or why its last resume failed."""
    expires_at: datetime | None = None
    """When the sandbox ends unless it is resumed."""
    revision: int = 0
    """Counts changes to the `Sandbox` since its save. Each needs a new manifest in the store."""
    is_displaced: bool = False
    """The node paused the sandbox, for a drain or a stop. The sandbox resumes by itself."""


OnTimeout = Literal["kill", "pause", "pause without memory"]


@dataclass(frozen=True)
class Lifecycle:
    """What happens to a sandbox when nobody attends to it."""

    on_timeout: OnTimeout = "kill"
    wakes_on_traffic: bool = False
    retention_seconds: float | None = None
    """How long the sandbox may stay paused, or None for no limit."""


@dataclass(frozen=True)
class RequestKey:
    """An idempotency key: a request with one is done only once, whichever server gets it."""

    name: str
    """The caller's name for the request. Different owners may use the same name."""
    request: str
    """A digest of the request, which tells a repeat from another request under the same name."""


@dataclass(frozen=True)
class SandboxRequest:
    template: str | FromImage
    """An image, or a template's id or name, optionally followed by `:tag` or `:build id`."""
    timeout_seconds: float
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    egress: Egress | None = None
    """If `egress` or `ingress` is None, the sandbox gets those rules from its snapshot."""
    cpus: float | None = None
    memory_mb: int | None = None
    lifecycle: Lifecycle = Lifecycle()
    ingress: Ingress | None = None
    disk_mb: int | None = None
    """The disk's size, for a start from an image. A template fixes the size of its disk."""
    inherited: tuple[str, ...] = ()
    """Fields of `egress` and `ingress` to take from the snapshot even though these are given."""
    key: RequestKey | None = None
    group: GroupRequest | None = None
    """Makes a group, whose main member the other fields describe."""
    volumes: tuple[MountRequest, ...] = ()


@dataclass(frozen=True)
class Resumption:
    """The arguments of `Sandboxes.resume`. None leaves the sandbox's own value as it is."""

    timeout_seconds: float
    memory: bool = True
    """If False, a paused sandbox boots from its disk, and its saved memory is dropped."""
    cpus: float | None = None
    memory_mb: int | None = None
    on_timeout: OnTimeout | None = None


StartedBy = Literal["pool", "restore", "boot"]


@dataclass(frozen=True)
class Sandbox:
    """A description of a sandbox at one moment."""

    id: str
    owner: str
    node: str
    state: SandboxState
    template_id: str
    """For a sandbox that started from an image, this and `template_name` hold the image's name."""
    template_name: str
    build_id: str
    resources: Resources
    labels: Mapping[str, str]
    env: Mapping[str, str]
    egress: Egress
    access_token: str
    started_at: datetime
    expires_at: datetime
    """When the timeout passes. This has no meaning while the sandbox is paused."""
    timeout_seconds: float = 0
    """The timeout that the sandbox was created with."""
    lifecycle: Lifecycle = Lifecycle()
    started_by: StartedBy = "boot"
    pause: Pause | None = None
    ingress: Ingress = field(default_factory=Ingress)
    traffic_token: str = ""
    """The token that opens the sandbox's ports if they are not public. It opens nothing else."""
    storage_error: str | None = None
    """Why a read of the sandbox's disks or saved memory has failed."""
    task: str = ""
    """The name by which records are grouped: a label's value, or else the template's name."""
    group: Group | None = None
    parent_id: str | None = None
    """The sandbox of which this one is a fork."""
    phase: Phase | None = None
    """None until the client names one. All that happens until then counts as the agent's."""
    packages: Packages | None = None
    """None if release 0.1.0 made the sandbox, whose guest does not trust the gate."""
    volumes: tuple[VolumeMount, ...] = ()

    @property
    def writes_volumes(self) -> bool:
        return any(not mount.read_only for mount in self.volumes)

    @property
    def egress_in_force(self) -> Egress:
        return egress_in_force(self.egress, self.owner, self.packages, self.phase)

    @property
    def sizes(self) -> Sequence[Resources]:
        """The size of each member."""
        return member_sizes(self.resources, self.group)

    def member(self, index: int) -> "Sandbox":
        """The description of one member, with its own id and token. All else is the group's."""
        if not (index and self.group):
            return self
        sidecar = self.group.sidecars[index - 1]
        own = {name: value for name, value in vars(sidecar).items() if name != "layout"}
        token = member_token(self.access_token, index)
        return replace(self, id=member_id(self.id, index), access_token=token, volumes=(), **own)

    @property
    def is_displaced(self) -> bool:
        return self.pause is not None and self.pause.is_displaced

    @property
    def deadline(self) -> datetime | None:
        """When the running sandbox's timeout passes, or the paused sandbox's retention."""
        if self.state == SandboxState.RUNNING:
            return self.expires_at
        return self.pause.expires_at if self.pause else None


def egress_in_force(
    egress: Egress, owner: str, packages: Packages | None, phase: Phase | None
) -> Egress:
    """A sandbox's rules as its network slot gets them."""
    packages = packages or Packages("off")
    # A recording is the verifier's: an agent would learn from it, and get its aged indexes.
    if packages.recording and phase not in (None, Phase.VERIFIER):
        packages = Packages(before=packages.before)
    owner = owner if packages.recording or egress.header_rules else ""
    if packages == egress.packages and not owner:
        return egress
    return replace(egress, packages=packages, owner=owner)


@dataclass(frozen=True)
class SandboxFilter:
    """Which sandboxes to list. A sandbox must pass every field."""

    states: tuple[SandboxState, ...] = (SandboxState.RUNNING, SandboxState.PAUSED)
    labels: Mapping[str, str] = field(default_factory=dict)
    task: str | None = None
    template: str | None = None
    """A template's id or name, or the name of an image."""
    build_id: str | None = None
    """Widens `template`: a sandbox of this build passes that too."""
    started_after: datetime | None = None
    """A sandbox that started at this very time passes."""


@dataclass(frozen=True)
class SandboxPage:
    """A part of a listing, whose order is by start and then by id."""

    limit: int | None = None
    after: tuple[datetime, str] | None = None
    """The start and the id of the sandbox that the page follows, which need not exist any more."""
    offset: int = 0
    """How many sandboxes to skip. Unlike `after`, this takes time for each."""
    oldest_first: bool = False


EventKind = Literal["started", "paused", "resumed", "rolled back", "ended"]


@dataclass(frozen=True)
class LifecycleEvent:
    """A change of a sandbox's state, as the hook `aenv_lifecycle_event` receives it."""

    kind: EventKind
    sandbox: Sandbox
    at: datetime
    cause: str | None = None
    """Why the sandbox ended."""
