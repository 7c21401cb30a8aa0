"""The names and addresses that the parts of the network agree on."""

from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Interface, IPv4Network

from aenv_core.settings.network import RANGE_PREFIX, WIDE_RANGE_PREFIX

LINK_PREFIX = "aenv"
"""Starts the name of every home's links on the host."""

UPLINK = "uplink"
INNER_LINK = "guest"
PEER_LINK, VOLUME_LINK = "peer", "volume"
"""These start the names of a slot's links to other members' slots. The second carries volumes."""
GATEWAY = IPv4Interface("169.254.77.1/30")
GUEST = IPv4Interface("169.254.77.2/30")
STAND_INS = IPv4Network("192.88.99.0/24")
"""The addresses that guests get for the package cache's hosts. RFC 7526 has retired the range."""
SLOT_TABLE = "aenv"

SLOT_INDEXES = range(2, 20480)
"""Enough for the most sandboxes that a node may have, and for spare and dying slots besides."""
_MAX_IN_USUAL_RANGE = 12_000

_DIGITS = "0123456789abcdefghijklmnopqrstuv"


@dataclass(frozen=True)
class NetworkLayout:
    """One home's share of the host's network."""

    instance: str
    addresses: IPv4Network
    mtu: int

    @property
    def host_address(self) -> IPv4Address:
        """The host's end of every slot's uplink."""
        return self.addresses[1]

    @property
    def indexes(self) -> range:
        return range(SLOT_INDEXES.start, min(SLOT_INDEXES.stop, self.addresses.num_addresses - 1))

    def slot_name(self, index: int) -> str:
        """The slot's name in the namespace store, from which a later server learns the range."""
        prefix = self.addresses.prefixlen
        return str(self.addresses[index]) + (f"_{prefix}" if prefix != RANGE_PREFIX else "")

    def host_link(self, index: int) -> str:
        # Three digits are all that a link's name has room for.
        digits = "".join(_DIGITS[index >> shift & 31] for shift in (10, 5, 0))
        return link_prefix(self.instance) + digits


def link_prefix(instance: str) -> str:
    return LINK_PREFIX + instance


def parse_slot_name(name: str) -> tuple[IPv4Network, int]:
    """The slot's range, and its index."""
    address, _, prefix = name.partition("_")
    slot = IPv4Interface(f"{address}/{prefix or RANGE_PREFIX}")
    return slot.network, int(slot.ip) - int(slot.network.network_address)


def range_prefix(max_sandboxes: int) -> int:
    return RANGE_PREFIX if max_sandboxes <= _MAX_IN_USUAL_RANGE else WIDE_RANGE_PREFIX
