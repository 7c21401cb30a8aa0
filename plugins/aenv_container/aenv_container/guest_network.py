"""Reads and sets up a guest's own network namespace, from the host. All calls block briefly."""

import fcntl
import re
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, ip_address
from pathlib import Path

from aenv_core.host.files import write_kernel_file
from aenv_core.host.links import GUEST_LINK
from aenv_core.host.namespaces import entered_network
from aenv_core.model.group import GROUP_NETWORK
from aenv_core.model.machine import NetworkSlot

_GET_ADDRESS, _GET_MASK = 0x8915, 0x891B
_ESTABLISHED = "01"
_OPEN_STATES = (_ESTABLISHED, "03", "08")  # also SYN_RECV and CLOSE_WAIT
_QUEUES, _INODE = 4, 9


@contextmanager
def network_of(pid: int) -> Iterator[int]:
    """A descriptor of the process's network namespace."""
    with open(f"/proc/{pid}/ns/net", "rb", buffering=0) as network:
        yield network.fileno()


def _lines(pid: int, table: str) -> Iterator[str]:
    """The lines of a table in /proc/PID/net, and of its twin for IPv6 if the kernel has that."""
    for name in (table, f"{table}6"):
        with suppress(FileNotFoundError):
            yield from Path(f"/proc/{pid}/net/{name}").read_text().splitlines()


def has_tcp(pid: int) -> bool:
    """Whether the guest has a TCP socket in use. Counting sockets is quicker than listing them."""
    return any(re.match(r"TCP6?: inuse [1-9]", line) for line in _lines(pid, "sockstat"))


def udp_sockets_with_data(pid: int) -> set[str]:
    """Each socket as a link in /proc/PID/fd names it."""
    if not any(re.match(r"UDP6?: inuse [1-9]", line) for line in _lines(pid, "sockstat")):
        return set()
    rows = (row for row in map(str.split, _lines(pid, "udp")) if row[0] != "sl")  # a heading
    return {f"socket:[{row[_INODE]}]" for row in rows if int(row[_QUEUES].partition(":")[2], 16)}


def has_outside_connections(pid: int) -> bool:
    """Connections that the guest accepted count too, such as a WebSocket."""
    rows = (line.replace(":", " ").split()[1:6] for line in _lines(pid, "tcp"))  # headings too
    return any(
        state == _ESTABLISHED and peer != own and _is_remote(peer)
        for own, _, peer, _, state in rows
    )


def unheld_group_port(pid: int) -> int | None:
    """The port of a connection to another member that CRIU would drop, since no process holds it.

    Such a connection is not yet accepted, or was closed with data still to send.
    """
    for row in map(str.split, _lines(pid, "tcp")):
        is_unheld = row[_INODE] == "0" and _address(row[2].partition(":")[0]) in GROUP_NETWORK
        if is_unheld and (row[3] in _OPEN_STATES or int(row[_QUEUES].partition(":")[0], 16)):
            return int(row[1].partition(":")[2], 16)
    return None


def _is_remote(listed: str) -> bool:
    return not ((address := _address(listed)).is_loopback or address in GROUP_NETWORK)


def _address(listed: str) -> IPv4Address | IPv6Address:
    """The kernel lists an address as words of 32 bits in the host's order."""
    words = [int(listed[at : at + 8], 16) for at in range(0, len(listed), 8)]
    address: IPv4Address | IPv6Address = ip_address(struct.pack(f"={len(words)}I", *words))
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return address


def disable_mptcp(network: int) -> None:
    """CRIU cannot save an MPTCP socket. Programs that try for one, as Go's do, fall back to TCP."""
    with entered_network(network), suppress(FileNotFoundError):  # the kernel has no MPTCP
        write_kernel_file("/proc/sys/net/mptcp/enabled", 0)


def _guest_address(pid: int) -> IPv4Interface:
    request = GUEST_LINK.encode().ljust(40, b"\0")
    with network_of(pid) as network, entered_network(network), socket.socket() as asker:
        address, mask = (
            IPv4Address(fcntl.ioctl(asker, what, request)[20:24])
            for what in (_GET_ADDRESS, _GET_MASK)
        )
    return IPv4Interface(f"{address}/{mask}")


def gateway_of(pid: int) -> IPv4Interface:
    guest = _guest_address(pid)
    gateway = next(host for host in guest.network.hosts() if host != guest.ip)
    return IPv4Interface(f"{gateway}/{guest.netmask}")


def addressed_like(slot: NetworkSlot, pid: int) -> NetworkSlot:
    """`slot`, with the address of that process's guest: saved sockets may be bound to it."""
    return replace(slot, guest=_guest_address(pid), gateway=gateway_of(pid))
