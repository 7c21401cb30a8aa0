"""Snapshots: the one stored form of templates and build-cache entries."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class StoredFile:
    """An immutable file. Its id is never reused."""

    id: str
    format: str
    size: int


@dataclass(frozen=True)
class Chunk:
    """A piece of a stored file. What no chunk covers is zeros."""

    offset: int
    length: int
    digest: str


@dataclass(frozen=True)
class StartSettings:
    """What commands get when they ask for nothing else, and what runs at boot."""

    user: str = "root"
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    start_command: str | None = None
    ready_command: str | None = None


@dataclass(frozen=True)
class Snapshot:
    id: str
    files: Mapping[str, StoredFile]
    """By role: `image` and `template`."""
    start: StartSettings
    vmm: str
