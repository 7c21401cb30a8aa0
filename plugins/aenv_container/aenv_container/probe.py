"""Whether this host can run containers."""

import os
import platform
from dataclasses import replace
from pathlib import Path

from aenv_container.criu.self_test import working_criu
from aenv_container.launch import launcher_path
from aenv_container.merging import can_merge
from aenv_container.seccomp import compile_filter
from aenv_container.settings import ContainerSettings
from aenv_core.host.cgroups import hierarchies
from aenv_core.host.devices import has_device
from aenv_core.host.mounts import knows_filesystem
from aenv_core.host.processes import kernel_version
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.model.node import Finding

# The first Linux whose overlayfs takes id-mapped layers.
_OLDEST_KERNEL = (5, 19)
_NAMESPACES = ("user", "pid", "mnt", "net", "ipc", "uts", "cgroup")


def probe(settings: ContainerSettings, host: Host) -> list[Finding]:
    if not os.access(launcher_path(), os.X_OK):
        message = f"aenv-container has no launcher for {platform.machine()}"
        return [Finding("failure", message, "reinstall it on an x86_64 or aarch64 host")]
    failures = []
    if kernel_version() < _OLDEST_KERNEL:
        message = f"Linux {platform.release()} cannot map the ids of overlay layers"
        failures.append(Finding("failure", message, "boot Linux 5.19 or newer"))
    for name in _NAMESPACES:
        limit = Path(f"/proc/sys/user/max_{name}_namespaces")
        if not Path("/proc/self/ns", name).exists() or not int(limit.read_text()):
            cure = f"build them into the kernel, and set user.{limit.name} above 0 with sysctl"
            failures.append(Finding("failure", f"{name} namespaces are off", cure))
    if not knows_filesystem("overlay"):
        failures.append(Finding("failure", "the kernel has no overlayfs", "run: modprobe overlay"))
    if not has_device("fuse"):  # FUSE tells each sandbox its size
        failures.append(Finding("failure", "the kernel has no FUSE", "run: modprobe fuse"))
    try:
        compile_filter()
        version = 1 if hierarchies().v1 else 2
    except SetupError as error:
        return [*failures, Finding("failure", str(error))]
    message = f"namespaces, seccomp, overlayfs and cgroup v{version} are in place"
    if settings.merge_memory and not can_merge():
        cure = "boot Linux 6.7 or newer with CONFIG_KSM, or unset plugins.container.merge_memory"
        failures.append(Finding("failure", "the kernel cannot merge sandboxes' memory", cure))
    return failures or [Finding("ok", message), _probe_criu(settings, host)]


def _probe_criu(settings: ContainerSettings, host: Host) -> Finding:
    found = working_criu(settings, host)
    if isinstance(found, Finding):
        return replace(found, message=f"memory cannot be saved: {found.message}")
    if not found.has_patches:
        message = f"{found.program} lacks aenv's fixes: a restore can drop SQLite's locks"
        return Finding("warning", message, "unset plugins.container.criu, and run `aenv setup`")
    return Finding("ok", f"{found.program} saves and restores a sandbox")
