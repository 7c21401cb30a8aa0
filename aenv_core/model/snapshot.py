"""Snapshots: the one stored form of templates, cached steps, paused sandboxes and fork points.

Each file of a snapshot has a *role*: `IMAGE`, `TEMPLATE`, `PRIVATE`, `STARTED` or `MEMORY` + name.
An image may be a stack of disks: `IMAGE` is then the top one, and `image/1` lies right below it.
A group's snapshot also has its sidecars' files, whose roles start with the member's number and `/`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from aenv_core.model.group import Group
from aenv_core.model.machine import Cpu, Resources
from aenv_core.model.network import Egress, Ingress
from aenv_core.model.volume import VolumeMount

IMAGE, TEMPLATE = "image", "template"
PRIVATE = "private"
"""The role of the disk that holds what a sandbox had written."""
STARTED = "started"
"""The role of a warm template's private disk after its start command. It goes with the memory."""
MEMORY = "memory/"
"""The prefix of the role of each memory file that the VMM saved."""
EXT4 = "ext4"
"""The format of every disk but a ready-made image and an `EXT4_LAYER`."""
EXT4_LAYER = "ext4-layer"
"""An ext4 with an image's changes to the disks below. Releases that stack no disks refuse it."""

_MEMBER_PREFIX = re.compile(r"[0-9]+/")


def member_role(index: int, role: str) -> str:
    return f"{index}/{role}" if index else role


def plain_role(role: str) -> str:
    """The role that the file has for its own member."""
    return role.partition("/")[2] if _MEMBER_PREFIX.match(role) else role


def image_role(depth: int) -> str:
    """The role of the image's disk that has `depth` of the image's disks above it."""
    return f"{IMAGE}/{depth}" if depth else IMAGE


def role_kind(role: str) -> str:
    """`plain_role`, but `IMAGE` for each of an image's disks."""
    plain = plain_role(role)
    return IMAGE if plain.startswith(f"{IMAGE}/") else plain


@dataclass(frozen=True)
class StoredFile:
    """An immutable file of a snapshot. A file's id is never reused."""

    id: str
    format: str
    size: int


@dataclass(frozen=True)
class Chunk:
    """Up to 1 MiB of pages, which many files may share. A name always means the same bytes."""

    name: str
    length: int


class Extent(NamedTuple):
    """`length` bytes at `offset` in a file, which lie at `start` in `FileIndex.chunks[chunk]`."""

    offset: int
    length: int
    chunk: int
    start: int


@dataclass(frozen=True)
class FileIndex:
    """What a reader needs to find any range of a stored file."""

    chunks: Sequence[Chunk]
    extents: Sequence[Extent]
    """The file's extents, sorted by offset and without overlaps. All other bytes are zeros."""
    fingerprint: bytes = b""
    """A digest of the whole file, with which the core checks a whole copy."""


@dataclass(frozen=True)
class Healthcheck:
    argv: tuple[str, ...]
    options: Mapping[str, str]
    """The flags of a Dockerfile's HEALTHCHECK, such as `start-period`, as written there."""


@dataclass(frozen=True)
class ImageCommand:
    """What a container of an image would run."""

    entrypoint: tuple[str, ...] = ()
    cmd: tuple[str, ...] | None = ()
    """None if the base image's is not known."""
    healthcheck: Healthcheck | None = None


@dataclass(frozen=True)
class StartSettings:
    """The default user, folder and variables of a sandbox's commands, and what runs at its boot."""

    user: str = "root"
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    start_command: str | None = None
    ready_command: str | None = None
    is_entrypoint: bool = False
    """The start command is a Dockerfile's: quoted words that need no shell, and that may fail."""
    left_to_client: ImageCommand | None = field(default=None, repr=False)
    """Set by a build that starts nothing. Not in the `repr`, which keys every cached step."""


@dataclass(frozen=True)
class Snapshot:
    """Immutable disks, and optionally memory, from which any number of machines can start."""

    id: str
    files: Mapping[str, StoredFile]
    """The snapshot's files, by role."""
    start: StartSettings
    vmm: str
    resources: Resources | None = None
    """The size of the machine whose memory was saved, or None if the snapshot has no memory."""
    storage_error: str | None = None
    """The saved sandbox's storage error. Sandboxes that start from the snapshot inherit it."""
    cpu: Cpu | None = None
    """The CPU that the memory was saved on."""
    host_oom_kills: int = 0
    """How many processes the saved sandbox had lost for the host's memory. Also inherited."""
    egress: Egress = field(default_factory=Egress)
    """With `ingress`, the saved sandbox's rules. A new sandbox has them unless it names others."""
    ingress: Ingress = field(default_factory=Ingress)
    group: Group | None = None
    sidecar_starts: tuple[StartSettings, ...] = ()
    trusted: str = ""
    """A digest of the certificates that the saved guest was given, if that is known."""
    volumes: tuple[VolumeMount, ...] = ()
    """Each has its disk among the files. In a group, these are the main member's."""
    volumes_in_memory: int = 0
    """How many of `volumes` the saved memory has mounted. A start mounts the later ones."""

    @property
    def memory(self) -> dict[str, StoredFile]:
        """The memory files, by the names that the VMM gave them."""
        return {
            role.removeprefix(MEMORY): file
            for role, file in self.files.items()
            if role.startswith(MEMORY)
        }

    @property
    def is_warm_template(self) -> bool:
        """Whether the memory only spares a template's start command, so that a boot is as good."""
        return STARTED in self.files

    def without_memory(self) -> "Snapshot":
        files = self.files_of(IMAGE, TEMPLATE, PRIVATE, *self.volume_roles())
        return replace(self, files=files, resources=None, cpu=None)

    def volume_roles(self, *, read_only: bool | None = None) -> set[str]:
        return {mount.role for mount in self.volumes if read_only in (None, mount.read_only)}

    def files_of(self, *roles: str) -> dict[str, StoredFile]:
        """The files with these roles, of all members. `IMAGE` stands for all an image's disks."""
        return {role: file for role, file in self.files.items() if role_kind(role) in roles}

    def parts(self) -> list["Snapshot"]:
        """For each member, a snapshot with this id and only that member's files."""
        if not self.group:
            return [self]
        starts, parts = [self.start, *self.sidecar_starts], []
        sizes = [self.resources, *(sidecar.resources for sidecar in self.group.sidecars)]
        for index, (start, size) in enumerate(zip(starts, sizes, strict=True)):
            plain = ((role, plain_role(role)) for role in self.files)
            files = {
                own: self.files[role] for role, own in plain if role == member_role(index, own)
            }
            part = replace(self, files=files, start=start, group=None, sidecar_starts=())
            part = replace(part, volumes=()) if index else part
            parts.append(replace(part, resources=size if part.memory else None))
        return parts
