"""Settings of the host that make microVMs slow to start."""

import platform
from pathlib import Path

from aenv_core.host.cgroups import hierarchies
from aenv_core.host.mounts import current_mounts
from aenv_core.host.processes import kernel_version
from aenv_core.model.node import Finding

# Linux 6.0 made a move between cgroups wait for all CPUs. Before 6.12's updates, KVM moves a
# thread of its own for each new VM.
_FIRST_SLOW, _FIRST_MENDED = (6, 0), (6, 12)
_NX_HUGE_PAGES = Path("/sys/module/kvm/parameters/nx_huge_pages")
_MULTIHIT = Path("/sys/devices/system/cpu/vulnerabilities/itlb_multihit")


def slow_starts() -> list[Finding]:
    if platform.machine() != "x86_64" or not _FIRST_SLOW <= kernel_version() < _FIRST_MENDED:
        return []
    cgroups = (mount for mount in current_mounts() if mount.filesystem in ("cgroup", "cgroup2"))
    if (
        any("favordynmods" in mount.options for mount in cgroups)
        or _read(_NX_HUGE_PAGES) == "never"
    ):
        return []
    if hierarchies().v1:
        cure = "boot with cgroup_favordynmods=true"
    else:
        cure = "run `mount -o remount,favordynmods /sys/fs/cgroup` after each boot"
    if _read(_MULTIHIT) == "Not affected":  # elsewhere, a guest could then crash the host
        cure = f"boot with kvm.nx_huge_pages=never, or {cure}"
    message = (
        f"on Linux {platform.release()}, KVM_CREATE_VM waits for a lock of the cgroups, "
        "which slows every start and restore"
    )
    return [Finding("warning", message, cure)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
