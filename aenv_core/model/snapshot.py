"""Snapshots: the one stored form of templates, cached steps, paused sandboxes and fork points."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from aenv_core.model.machine import Resources

IMAGE, TEMPLATE = "image", "template"
PRIVATE = "private"
"""What a sandbox had written."""
STARTED = "started"
"""The private disk after a warm template's start command. It goes with the memory."""
MEMORY = "memory/"
"""Starts the role of each file that the VMM saved."""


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
    """By role."""
    start: StartSettings
    vmm: str
    resources: Resources | None = None
    """Of the machine whose memory it holds. None if it holds none."""

    @property
    def memory(self) -> dict[str, StoredFile]:
        """By the names that the VMM gave them."""
        return {
            role.removeprefix(MEMORY): file
            for role, file in self.files.items()
            if role.startswith(MEMORY)
        }

    @property
    def is_warm_template(self) -> bool:
        """Its memory only saves the time of its start command, so a boot is as good."""
        return STARTED in self.files

    def without_memory(self) -> "Snapshot":
        disks = {r: file for r, file in self.files.items() if r in (IMAGE, TEMPLATE, PRIVATE)}
        return replace(self, files=disks, resources=None)
