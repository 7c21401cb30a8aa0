"""What no save carries along of a guest's own network namespace."""

import fcntl
import socket
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from aenv_core.host.links import GUEST_LINK
from aenv_core.host.namespaces import entered_network
from aenv_core.model.machine import NetworkSlot

_GET_ADDRESS, _GET_MASK = 0x8915, 0x891B


def disable_mptcp(network: int) -> None:
    """CRIU cannot save such a socket. Programs that try for one, as Go's do, fall back to TCP."""
    with entered_network(network), suppress(FileNotFoundError):  # the kernel has no MPTCP
        Path("/proc/sys/net/mptcp/enabled").write_text("0")


def addressed_like(slot: NetworkSlot, pid: int) -> NetworkSlot:
    """With the address of that process's guest, to which its saved sockets may be bound."""
    request = GUEST_LINK.encode().ljust(40, b"\0")
    with (
        open(f"/proc/{pid}/ns/net", "rb", buffering=0) as network,
        entered_network(network.fileno()),
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asker,
    ):
        address, mask = (
            IPv4Address(fcntl.ioctl(asker, what, request)[20:24])
            for what in (_GET_ADDRESS, _GET_MASK)
        )
    guest = IPv4Interface(f"{address}/{mask}")
    gateway = next(host for host in guest.network.hosts() if host != address)
    return replace(slot, guest=guest, gateway=IPv4Interface(f"{gateway}/{mask}"))
