"""Templates, their builds, and the recipes that builds follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.machine import Resources

DEFAULT_TAG = "default"


@dataclass(frozen=True)
class Run:
    command: str
    user: str | None = None


@dataclass(frozen=True)
class Copy:
    """Copy `source`, a path or glob within the uploaded tar, as Docker's COPY does."""

    upload: str
    source: str
    destination: str
    owner: str | None = None
    mode: int | None = None


@dataclass(frozen=True)
class SetEnv:
    """Values may refer to earlier variables, as `$NAME` or `${NAME}`."""

    variables: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class SetWorkdir:
    path: str


@dataclass(frozen=True)
class SetUser:
    user: str


Step = Run | Copy | SetEnv | SetWorkdir | SetUser


@dataclass(frozen=True)
class RegistryLogin:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class FromImage:
    reference: str
    login: RegistryLogin | None = None


@dataclass(frozen=True)
class FromTemplate:
    reference: str


@dataclass(frozen=True)
class Recipe:
    base: FromImage | FromTemplate
    steps: Sequence[Step] = ()
    start_command: str | None = None
    ready_command: str | None = None
    rebuild_from: int | None = None
    """The index of the first step that must not come from the cache."""


class BuildState(StrEnum):
    WAITING = "waiting"
    BUILDING = "building"
    READY = "ready"
    FAILED = "failed"


@dataclass(frozen=True)
class BuildFailure:
    message: str
    step: int | Literal["base", "finalize"]
    """A step's number, counted from 1, or what comes before or after the steps."""


@dataclass(frozen=True)
class Template:
    id: str
    owner: str
    name: str
    created_at: datetime


@dataclass(frozen=True)
class Build:
    id: str
    template: Template
    state: BuildState
    resources: Resources
    tags: Sequence[str]
    """The tags that it was requested with."""
    created_at: datetime
    snapshot_id: str | None = None
    failure: BuildFailure | None = None
    sandbox_id: str | None = None
    """Set if it is a snapshot of that sandbox."""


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
