"""Which addresses are not the public internet."""

from ipaddress import IPv4Address, IPv4Network

NON_PUBLIC = tuple(
    IPv4Network(network)
    for network in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",  # Carrier-grade NAT, and some clouds' metadata.
        "127.0.0.0/8",
        "168.63.129.16/32",  # Azure's host services, on an address that looks public.
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",  # Multicast, reserved and broadcast.
    )
)


def is_public(address: IPv4Address) -> bool:
    return not any(address in network for network in NON_PUBLIC)
