"""Volumes: folders that outlive the sandboxes that mount them.

A volume is an ext4 disk with its files in `/volumes/ID`, which is where a group's volume lies on
its holder's disk. Each *version* of a volume is a snapshot whose only file is that disk.

A sandbox's own snapshot has the disk of each volume that it mounts. Read-only mounts share the
disk. The *writer*, of which a volume has at most one, is a sandbox that mounts a clone of the
disk, and that clone becomes the next version whenever the writer is saved or ends.
"""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

VOLUME = "volume/"
"""The prefix of the role that a volume's disk has in a snapshot. The volume's id follows."""
VOLUMES_LABEL = "aenv.volumes"
"""Mounts, as `NAME:PATH` or `NAME:PATH:ro` between commas, for clients that pass only labels."""
MAX_VOLUME_MOUNTS = 8
"""A VMM may allow a machine fewer."""


@dataclass(frozen=True)
class Volume:
    """A description of a volume at one moment."""

    id: str
    owner: str
    name: str
    size_mb: int
    read_only: bool
    vmm: str
    """Only this VMM opens the disk, since no host may mount what a microVM has written."""
    created_at: datetime
    changed_at: datetime
    snapshot_id: str
    """The present version."""
    writer: str | None = None
    """The id of the running or paused sandbox that has the volume mounted writable."""
    is_saved: bool = True
    """False if a sandbox may have written more than the present version holds."""
    lost_writes: str | None = None
    """How writes were lost. Such a volume is refused until its owner accepts the loss."""


@dataclass(frozen=True)
class VolumeRequest:
    name: str
    size_mb: int | None = None
    image: str | None = None
    """The volume starts with the files that this image has at `image_path`."""
    image_path: str = "/"
    read_only: bool = False


@dataclass(frozen=True)
class MountRequest:
    name: str
    path: str
    read_only: bool | None = None
    """With None, the volume's own `read_only` decides."""


@dataclass(frozen=True)
class VolumeMount:
    volume_id: str
    name: str
    path: str
    read_only: bool

    @property
    def role(self) -> str:
        return VOLUME + self.volume_id


@dataclass(frozen=True)
class VolumeDisk:
    """A mount, with the file or block device that a VMM is to use for it."""

    mount: VolumeMount
    file: Path
    number: int
    """Counts a machine's read-only disks from 0, and its writable ones too."""


@dataclass(frozen=True)
class Attributes:
    """None leaves a value as it is, and gives a new file or folder the default."""

    uid: int | None = None
    gid: int | None = None
    mode: int | None = None


@dataclass(frozen=True)
class VolumeEntry:
    """What `lstat` says of a path in a volume. Times are in Unix nanoseconds."""

    path: str
    mode: int
    size: int
    uid: int
    gid: int
    accessed_ns: int
    modified_ns: int
    changed_ns: int
    target: str | None = None
