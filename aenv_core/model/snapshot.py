"""Snapshots: the one stored form of templates, cached steps, paused sandboxes and fork points."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from aenv_core.model.machine import Cpu, Resources
from aenv_core.model.network import Egress, Ingress

IMAGE, TEMPLATE = "image", "template"
PRIVATE = "private"
"""What a sandbox had written."""
STARTED = "started"
"""The private disk after a warm template's start command. It goes with the memory."""
MEMORY = "memory/"
"""Starts the role of each file that the VMM saved."""
EXT4 = "ext4"
"""The format of every disk but a ready-made image."""


@dataclass(frozen=True)
class StoredFile:
    """An immutable file. Its id is never reused."""

    id: str
    format: str
    size: int


@dataclass(frozen=True)
class Chunk:
    """Up to 1 MiB of pages, which many files may share. A name always means the same bytes."""

    name: str
    length: int


class Extent(NamedTuple):
    """`length` bytes at `offset` in a file, which lie at `start` in one of its index's chunks."""

    offset: int
    length: int
    chunk: int
    start: int


@dataclass(frozen=True)
class FileIndex:
    """All that it takes to read any range of a stored file."""

    chunks: Sequence[Chunk]
    extents: Sequence[Extent]
    """By offset, without overlaps. What none covers is zeros."""
    fingerprint: bytes = b""
    """Of the whole file, for the core to check a local copy with."""


@dataclass(frozen=True)
class StartSettings:
    """What commands get when they ask for nothing else, and what runs at boot."""

    user: str = "root"
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    start_command: str | None = None
    ready_command: str | None = None
    is_entrypoint: bool = False
    """The start command is a Dockerfile's: quoted words that need no shell, and that may fail."""


@dataclass(frozen=True)
class Snapshot:
    id: str
    files: Mapping[str, StoredFile]
    """By role."""
    start: StartSettings
    vmm: str
    resources: Resources | None = None
    """Of the machine whose memory it holds. None if it holds none."""
    storage_error: str | None = None
    """Of the sandbox that it was taken from. What starts from it has that too."""
    cpu: Cpu | None = None
    """That its memory was saved on."""
    host_oom_kills: int = 0
    """Like `storage_error`: processes that its sandbox had lost for the host's want of memory."""
    egress: Egress = field(default_factory=Egress)
    """With `ingress`, the rules of its sandbox. A new sandbox has them unless it names others."""
    ingress: Ingress = field(default_factory=Ingress)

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
        return replace(self, files=disks, resources=None, cpu=None)
