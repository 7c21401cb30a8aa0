"""A guest's TCP connections, as the host sees them."""

import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

_ESTABLISHED, _LISTENING = "01", "0A"


def has_dialled_out(pid: int) -> bool:
    """Whether it has a connection to the outside that it did not accept. Blocks briefly."""
    rows = []
    for table in ("tcp", "tcp6"):
        with suppress(FileNotFoundError):  # the kernel has no IPv6
            lines = Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]
            rows += [line.replace(":", " ").split()[1:6] for line in lines]
    served = {port for _, port, _, _, state in rows if state == _LISTENING}
    return any(
        state == _ESTABLISHED and port not in served and peer != own and _is_remote(peer)
        for own, port, peer, _, state in rows
    )


def _is_remote(listed: str) -> bool:
    """The kernel lists an address as words of 32 bits in the host's order."""
    words = [int(listed[at : at + 8], 16) for at in range(0, len(listed), 8)]
    address: IPv4Address | IPv6Address = ip_address(struct.pack(f"={len(words)}I", *words))
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return not address.is_loopback
