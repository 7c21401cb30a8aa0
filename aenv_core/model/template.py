"""Templates and their builds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.machine import Resources

DEFAULT_TAG = "default"
BASE_TEMPLATE = "base"
"""The name of the default template. aenv builds a separate one for each key."""
IMAGE_LABEL = "aenv.image"
"""Names a template or an image, which takes the place of the default template."""


class BuildState(StrEnum):
    WAITING = "waiting"
    BUILDING = "building"
    READY = "ready"
    FAILED = "failed"


@dataclass(frozen=True)
class BuildFailure:
    message: str
    step: int | Literal["base", "finalize"]
    """The failed step's number, from 1. `base` comes before the steps, and `finalize` after."""


@dataclass(frozen=True)
class Template:
    id: str
    owner: str
    name: str
    created_at: datetime


@dataclass(frozen=True)
class Build:
    """One version of a template. A ready build has a snapshot that sandboxes start from."""

    id: str
    template: Template
    state: BuildState
    resources: Resources
    tags: Sequence[str]
    """The tags that the build was requested with. In a listing, the tags that point at it now."""
    created_at: datetime
    snapshot_id: str | None = None
    failure: BuildFailure | None = None
    sandbox_id: str | None = None
    """If the build is a snapshot of a sandbox, that sandbox's id."""
    finished_at: datetime | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """A snapshot's labels. The builds that `snapshot` and `add_tags` return are without them."""
    expires_at: datetime | None = None
    """When a snapshot is deleted."""


@dataclass(frozen=True)
class SnapshotTerms:
    """What a request adds to a snapshot."""

    labels: Mapping[str, str] = field(default_factory=dict)
    """The snapshot has these on top of its sandbox's labels."""
    lifetime_seconds: float | None = None


@dataclass(frozen=True)
class SnapshotFilter:
    """A snapshot must match all that is given."""

    template: str = ""
    """A template's name or id."""
    tag: str = ""
    sandbox_id: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PullRequest:
    image: str
    cpus: int | None = None
    """With None, a template that exists keeps its size."""
    memory_mb: int | None = None
    follows_tag: bool = False
    """Whether a template that exists is made anew if the image's tag has moved."""


@dataclass(frozen=True)
class Pull:
    template: str
    """The name of the image's template."""
    state: Literal["pending", "pulled", "reused"]
    problem: str | None = None
    """The registry's refusal, if the pull waits for a rate limit."""


@dataclass(frozen=True)
class Prefetch:
    name: str
    state: Literal["pending", "ready", "failed"]
    nodes: tuple[str, ...]
    problem: str | None = None


@dataclass(frozen=True)
class Overview:
    template: Template
    builds: Sequence[Build]
    """The template's builds, newest first. There is always at least one."""
    starts: int
    """How many sandboxes were created from the template."""
    last_started_at: datetime | None


@dataclass(frozen=True)
class Tag:
    name: str
    build_id: str
    created_at: datetime


@dataclass(frozen=True)
class LogLine:
    at: datetime
    level: Literal["info", "warn", "error"]
    message: str
