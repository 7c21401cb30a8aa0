"""The part of `aenv doctor` that compares the host's limits with `sandboxes.max_count`."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from aenv_core.model.node import Finding

# What one sandbox takes of each limit while it runs a few programs.
_SYSCTL_SHARES = {
    "kernel.pid_max": 16,
    "kernel.threads-max": 16,
    "fs.file-max": 64,
    "fs.mount-max": 2,
    "net.netfilter.nf_conntrack_max": 16,
    "user.max_net_namespaces": 3,
    "user.max_mnt_namespaces": 3,
    "user.max_user_namespaces": 2,
    "user.max_pid_namespaces": 2,
    "user.max_ipc_namespaces": 2,
    "user.max_uts_namespaces": 2,
    "user.max_cgroup_namespaces": 2,
    "user.max_time_namespaces": 2,
}
_OPEN_FILES_SHARE = 16


def probe_host_limits(max_count: int, sysctls: Path = Path("/proc/sys")) -> list[Finding]:
    findings = [
        Finding(
            "warning",
            f"{name} is {limit}, too low for sandboxes.max_count = {max_count}",
            f"{cure}{needed}, or lower sandboxes.max_count",
        )
        for name, limit, share, cure in _limits(sysctls)
        if limit < (needed := share * max_count)
    ]
    return findings or [Finding("ok", f"the host's limits allow {max_count} sandboxes")]


def _limits(sysctls: Path) -> Iterator[tuple[str, int, int, str]]:
    """Each limit's name, its value, a sandbox's share of it, and the start of its cure."""
    for name, share in _SYSCTL_SHARES.items():
        with suppress(OSError):  # this kernel has no such limit
            limit = int(sysctls.joinpath(*name.split(".")).read_text())
            yield name, limit, share, f"sysctl -w {name}="
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    cure = "start the server with `ulimit -Hn` or systemd's LimitNOFILE at "
    yield "the hard limit on open files", hard, _OPEN_FILES_SHARE, cure
