"""Templates and their builds."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.machine import Resources

DEFAULT_TAG = "default"
BASE_TEMPLATE = "base"
"""Every key has one of its own, which aenv builds."""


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
    """The tags that it was requested with. In a listing, those that lead to it now."""
    created_at: datetime
    snapshot_id: str | None = None
    failure: BuildFailure | None = None
    sandbox_id: str | None = None
    """Set if it is a snapshot of that sandbox."""
    finished_at: datetime | None = None


@dataclass(frozen=True)
class Overview:
    template: Template
    builds: Sequence[Build]
    """Newest first, and never empty."""
    starts: int
    """How many sandboxes were created from it."""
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
