"""Settings of a guest's own network namespace, which no save carries along."""

from contextlib import suppress
from pathlib import Path

from aenv_core.host.namespaces import entered_network


def disable_mptcp(network: int) -> None:
    """CRIU cannot save such a socket. Programs that try for one, as Go's do, fall back to TCP."""
    with entered_network(network), suppress(FileNotFoundError):  # the kernel has no MPTCP
        Path("/proc/sys/net/mptcp/enabled").write_text("0")
