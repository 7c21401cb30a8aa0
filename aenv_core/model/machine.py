"""What a VMM is asked to run, and what it reports. `interfaces.vmm` defines the terms."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from aenv_core.model.volume import VolumeDisk

HOSTNAME = "sandbox"
"""The host name of every guest. It is the same for all, so that a clone needs no new name."""
OUT_OF_MEMORY = "it ran out of memory"
"""What `Machine.wait` returns for a machine that ended at its own memory limit."""
OLD_AGENT = "the sandbox runs the agent of an earlier release: build its template again"


class GuestFault(str):
    """Words from `Machine.wait` for a machine that its own guest stopped or crashed."""

    __slots__ = ()


@dataclass(frozen=True)
class Resources:
    """The size of a sandbox or a machine."""

    cpus: int | float
    """The CPU time that it may use in a second. Whole numbers are stored as such."""
    memory_mb: int
    disk_mb: int

    @property
    def cores(self) -> int:
        """How many CPUs the guest sees."""
        return math.ceil(self.cpus)


@dataclass(frozen=True)
class Cpu:
    """A host's processor, as far as it decides where saved memory can be restored."""

    model: str
    features: frozenset[str]
    """The features of the processor's instruction set."""

    def restores(self, saved_on: "Cpu") -> bool:
        """Whether memory that was saved on the CPU `saved_on` can run on this CPU."""
        return self.model == saved_on.model and self.features >= saved_on.features


@dataclass(frozen=True)
class NetworkSlot:
    """A network namespace between one machine and the host, which does the NAT and filtering.

    The VMM adds one link named `link_name` to the namespace. That link gets the address `gateway`,
    and the guest gets the address `guest`. Both addresses are the same in every slot, so a restored
    guest keeps its own. The VMM must have removed the link when `Machine.stop` returns.
    """

    index: int
    """The slot's number: unique within the home, and below 20,480.

    It is below 16,384 unless `sandboxes.max_count` is over 12,000, or was so for a running sandbox.
    """
    namespace: Path
    address: IPv4Address
    """The address at which the host reaches the guest's ports."""
    link_name: str
    gateway: IPv4Interface
    guest: IPv4Interface
    mtu: int


@dataclass(frozen=True)
class Disks:
    """The ext4 disks, files or block devices, that overlayfs joins into a guest's root.

    An image's disks have their files at their roots. The other two have theirs under `/upper`,
    beside `/work`. On an unused private disk, `/upper` has a modification time of 0. The VMM must
    then give `/upper` the owner and mode of the layer below, since these become the root folder's.
    """

    image: Path
    template: Path | None
    """None in a build. There, the private disk's `/upper` must stay valid as a lower layer."""
    private: Path
    below_image: tuple[Path, ...] = ()
    """The image's other disks, from the top down. See `Capabilities.max_image_disks`."""


@dataclass(frozen=True)
class Membership:
    """What the restore of a group's member needs besides its own files."""

    address: IPv4Address
    """What the saved machine was given by `MemberMachine.join`."""
    volume_disks: Mapping[str, Path]
    """By volume, the private disk of its holder, whose own machine may be yet to start."""


@dataclass(frozen=True)
class MachineSpec:
    """All that a VMM needs to start one machine."""

    id: str
    resources: Resources
    max_processes: int
    disks: Disks
    network: NetworkSlot
    memory: Mapping[str, Path] = field(default_factory=dict)
    """What `Machine.save` wrote, as read-only files or block devices by name. Empty for a boot.

    In a restore, the private disk is a clone of the saved disk, and `resources` is the saved size.
    """
    membership: Membership | None = None
    """Set in the restore of a group's member, which must be frozen before any of it has run."""
    sharing_key: str | None = None
    """Restores of one save may share pages with each other only if they have the same key.

    Sharing lets a guest tell by timing what the others do. None if no other restore is expected.
    """
    volumes: tuple[VolumeDisk, ...] = ()
    """The disks that the saved memory has mounted, and those that `mount_volume` will be given."""


@dataclass(frozen=True)
class BlankSpec:
    """What a `MachineSpec` has before its template is known. The private disk is unused."""

    id: str
    resources: Resources
    max_processes: int
    private: Path
    network: NetworkSlot


@dataclass(frozen=True)
class Capabilities:
    """What a VMM can do on this host. The core adapts to these, and never to a VMM's name."""

    cannot_save_memory: str | None = None
    """Why this host can save only disks, and the cure. None if it can save memory too."""
    maps_memory: bool = False
    """A restore takes the host's memory only for the pages that the guest then touches."""
    mounts_disks: bool = True
    """The host's kernel reads a machine's disks, so ready-made images need a trusted registry."""
    resizes: bool = False
    """The VMM's machines support `Machine.resize`."""
    rewinds_clocks: bool = False
    """A restored guest's monotonic clocks go on from the freeze, however late the save came."""
    template_format: str | None = None
    """Set by a VMM whose restores are quicker than its boots, so that all templates are saved.

    The value is the format that `Machine.save` gives one of its files, for a machine that boots on
    this host now. The core boots and saves a template again for each other size or format.
    """
    max_image_disks: int = 1
    """How many disks of one image the VMM can stack. Images share only whole disks."""


@dataclass(frozen=True)
class Usage:
    """What a machine costs the host, and what a save of the machine would involve."""

    cpu_seconds: float
    memory_bytes: int
    oom_kills: int
    unsaved_bytes: int = 0
    """About how many bytes a save of the machine's memory would write."""
    has_programs: bool = False
    """The machine is frozen with processes besides the agent, whose clocks and timers run on."""
    has_connections: bool = False
    """The frozen processes have TCP connections with the outside, which a restore would reset."""


@dataclass(frozen=True)
class Reading:
    """What a guest uses, as the guest itself would see it. Counts begin at the machine's start."""

    cpu_seconds: float
    memory_bytes: int
    """The memory in use, without the page cache."""
    cache_bytes: int
    disk_bytes: int
    disk_total_bytes: int
    oom_kills: int = 0
    """How many processes were killed at the machine's own memory limit."""
    host_oom_kills: int = 0
    """How many processes were killed because the host had no memory left."""
    peak_memory_bytes: int = 0
    """The most that `memory_bytes` has been, also between readings."""


def with_console(cause: str, console: str) -> str:
    """Add what `Machine.console` returned, if anything, to the cause of a machine's end."""
    return f"{cause}; its console ends: {console}" if console else cause
