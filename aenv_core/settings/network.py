"""Settings for the sandboxes' network."""

from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from pydantic import Field, field_validator

from aenv_core.settings.values import Section

RANGE_PREFIX = 18
"""The size of the range that each home takes from `address_pools`."""
WIDE_RANGE_PREFIX = 17
"""The size of that range for a home with very many sandboxes."""


class NetworkSettings(Section):
    allowed_private_ranges: list[IPv4Network] = []
    detect: bool = True
    dns_servers: list[IPv4Address] = []
    extra_ca_certificates: list[Path] = []
    address_pools: list[IPv4Network] = Field(
        [IPv4Network("10.208.0.0/12"), IPv4Network("172.28.0.0/14"), IPv4Network("198.18.0.0/15")],
        min_length=1,
    )

    @field_validator("dns_servers")
    @classmethod
    def _reachable(cls, servers: list[IPv4Address]) -> list[IPv4Address]:
        for server in servers:
            if server.is_loopback or server.is_unspecified or server.is_multicast:
                raise ValueError(f"a sandbox cannot reach a resolver at {server}")
        return servers

    @field_validator("address_pools")
    @classmethod
    def _usable(cls, pools: list[IPv4Network]) -> list[IPv4Network]:
        for pool in pools:
            if not 8 <= pool.prefixlen <= RANGE_PREFIX:
                raise ValueError(f"{pool} must have a prefix from /8 to /{RANGE_PREFIX}")
            if pool.is_loopback or pool.is_link_local or pool.is_multicast or pool.is_reserved:
                raise ValueError(f"{pool} cannot be routed")
        return pools
