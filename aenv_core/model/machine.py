"""What a VMM is asked to run, and what it reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

HOSTNAME = "sandbox"
"""Of every guest, so that clones need no new one."""
OUT_OF_MEMORY = "it ran out of memory"
"""Why a machine ended, if its own limit is to blame."""


@dataclass(frozen=True)
class Resources:
    cpus: int
    memory_mb: int
    disk_mb: int


@dataclass(frozen=True)
class Cpu:
    model: str
    features: frozenset[str]
    """Of its instruction set."""

    def restores(self, saved_on: "Cpu") -> bool:
        """Whether memory that was saved on that CPU can run on this one."""
        return self.model == saved_on.model and self.features >= saved_on.features


@dataclass(frozen=True)
class NetworkSlot:
    """A sandbox's outer network namespace, which does its NAT and filtering.

    The VMM adds one link named `link_name` to it, gives that link `gateway`, and gives the
    guest `guest`. Both are the same in every slot. The link must be gone once the VMM has stopped.
    """

    index: int
    """Unique among the home's slots, and below 16,384."""
    namespace: Path
    address: IPv4Address
    """Where the host reaches the guest's ports."""
    link_name: str
    gateway: IPv4Interface
    guest: IPv4Interface
    mtu: int


@dataclass(frozen=True)
class Disks:
    """Three ext4 disks that overlayfs joins, each a file or a block device.

    The image's root is the disk's root. The other two keep their files under `/upper`, beside
    `/work`. On an unused disk `/upper` has a time of 0, and is to get the owner and mode of the
    root below it.
    """

    image: Path
    template: Path | None
    """None in a build, where the private disk is to become a template disk: its `/upper` must
    then stay valid as a lower layer."""
    private: Path


@dataclass(frozen=True)
class MachineSpec:
    id: str
    resources: Resources
    max_processes: int
    disks: Disks
    network: NetworkSlot
    memory: Mapping[str, Path] = field(default_factory=dict)
    """Read-only files or block devices with what `Machine.save` wrote, by name. With them, the
    private disk is a clone of the one that was saved, and the resources are the same."""


@dataclass(frozen=True)
class Capabilities:
    cannot_save_memory: str | None = None
    """The cause and its cure, on a host where only disks can be saved."""
    maps_memory: bool = False
    """A restore takes the host's memory only for the pages that the guest then touches."""
    mounts_disks: bool = True
    """The host's own kernel reads the file systems on a machine's disks."""
    resizes: bool = False
    """Its machines take `Machine.resize`."""
    rewinds_clocks: bool = False
    """A restored guest's monotonic clocks go on from its freeze, however late it was saved."""
    template_format: str | None = None
    """Set where a restore is quicker than a boot: the format of one saved file of a machine that
    booted on this host as it is now. Every template is then saved once it has booted, and again for
    each other size or format that is needed."""


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    memory_bytes: int
    oom_kills: int
    unsaved_bytes: int = 0
    """About how much a save of its memory would write."""
    has_programs: bool = False
    """It is frozen with processes besides the agent, and their clocks and timers run on."""
    has_connections: bool = False
    """Those processes have TCP connections with the outside, which a restore would reset."""


@dataclass(frozen=True)
class Reading:
    """What a guest uses, as it would itself see it."""

    cpu_seconds: float
    """Since this machine was started or restored."""
    memory_bytes: int
    """Without the cache."""
    cache_bytes: int
    disk_bytes: int
    disk_total_bytes: int
    oom_kills: int = 0
    """At its own limit. Also since it was started or restored."""
    host_oom_kills: int = 0
    """Because the host had no memory left."""
    peak_memory_bytes: int = 0
    """The most that `memory_bytes` has been, also between readings."""


def with_console(cause: str, console: str) -> str:
    return f"{cause}; its console ends: {console}" if console else cause
