"""A guest's TCP connections, as the host sees them."""

import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

_ESTABLISHED = "01"


def has_outside_connections(pid: int) -> bool:
    """Those that it accepted too, such as a WebSocket. Blocks briefly."""
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # the kernel has no IPv6
            lines = Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]
            rows += [line.replace(":", " ").split()[1:6] for line in lines]
    return any(
        state == _ESTABLISHED and peer != own and _is_remote(peer)
        for own, _, peer, _, state in rows
    )


def _is_remote(listed: str) -> bool:
    """The kernel lists an address as words of 32 bits in the host's order."""
    words = [int(listed[at : at + 8], 16) for at in range(0, len(listed), 8)]
    address: IPv4Address | IPv6Address = ip_address(struct.pack(f"={len(words)}I", *words))
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return not address.is_loopback
