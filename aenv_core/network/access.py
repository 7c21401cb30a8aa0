"""What sandboxes are given of the host's own network: resolvers, upstreams and certificates."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from aenv_core.model.node import Finding
from aenv_core.network import certificates
from aenv_core.network.cache.sites import Mirror, Sites
from aenv_core.network.gate.client import is_gates_variable
from aenv_core.network.gate.messages import GateSettings
from aenv_core.network.layout import STAND_INS, range_prefix
from aenv_core.network.proposals import upstreams_of
from aenv_core.network.ranges import is_public
from aenv_core.network.resolv_conf import ResolvConf, host_resolv_conf
from aenv_core.settings.network import NetworkSettings
from aenv_core.settings.schema import Settings


@dataclass(frozen=True)
class HostAccess:
    """What the operator's settings, and detection, let every sandbox use."""

    allowed_ranges: Sequence[IPv4Network]
    conf: ResolvConf
    upstreams: Mapping[str, str] = field(repr=False)
    extra_certificates: bytes
    findings: Sequence[Finding]
    """The other fields, in words for the operator."""
    range_prefix: int
    """The size of the range of addresses that the sandboxes need."""

    @property
    def resolvers(self) -> Sequence[IPv4Address]:
        return self.conf.servers

    @property
    def resolv_conf(self) -> bytes:
        """With no resolver, the gate still answers for the package cache's hosts."""
        return (self.conf if self.resolvers else ResolvConf([STAND_INS[53]])).render()

    @property
    def unnamed_mirrors(self) -> list[tuple[IPv4Address, int]]:
        """The upstreams that are given by address. A guest that asks for one gets the cache."""
        found = []
        for host, port in sorted(Sites((), self.upstreams).endpoints):
            with suppress(ValueError):
                found.append((IPv4Address(host), port))
        return found

    @property
    def reserved_ranges(self) -> list[IPv4Network]:
        """Addresses that the sandboxes' own range must not hide."""
        hosts = [*self.resolvers, *(address for address, _ in self.unnamed_mirrors)]
        # A wider range is a blanket permission, and may well cover every pool.
        narrow = [network for network in self.allowed_ranges if network.prefixlen >= 16]
        return [*map(IPv4Network, hosts), *narrow]


def find_access(all_settings: Settings, home: Path, root: Path = Path("/")) -> HostAccess:
    """Blocks. Raises SetupError for a file that cannot be used."""
    settings = all_settings.network
    conf = _choose_resolv_conf(settings, root)
    upstreams = upstreams_of(all_settings.packages, home)
    extras = {path: certificates.read_required(path) for path in settings.extra_ca_certificates}
    if settings.detect:
        extras |= certificates.added_locally(root)

    notes = [f"Sandboxes may reach {network}" for network in settings.allowed_private_ranges]
    notes += [f"Sandboxes use the resolver {server}, on port 53 only" for server in conf.servers]
    notes += [
        f"The package cache fetches {public} from {Mirror.parse(public, url).base}"
        for public, url in upstreams.items()
    ]
    notes += [f"Sandboxes trust the certificates in {path}" for path in extras]
    findings = [Finding("ok", note) for note in notes]
    if not conf.servers:
        message = "Sandboxes can look up only the package cache's hosts, as they have no resolver"
        findings.append(Finding("warning", message, "set network.dns_servers"))
    extra_pem = certificates.join(extras.values())
    prefix = range_prefix(all_settings.sandboxes.max_count)
    return HostAccess(settings.allowed_private_ranges, conf, upstreams, extra_pem, findings, prefix)


def gate_settings(
    settings: Settings, access: HostAccess, home: Path, seed: str, server_socket: Path
) -> GateSettings:
    lines = (line.lower().split() for line in access.conf.other_lines)
    return GateSettings(
        resolvers=list(access.resolvers),
        search_domains=[n.rstrip(".") for key, *names in lines if key != "options" for n in names],
        uses_own_resolvers=bool(settings.network.dns_servers),
        authority_seed=seed,
        extra_certificates=access.extra_certificates.decode(),
        variables={name: text for name, text in os.environ.items() if is_gates_variable(name)},
        hosts=settings.packages.hosts,
        upstreams=dict(access.upstreams),
        cache_folder=home / "packages",
        max_cache_bytes=settings.packages.max_cache_mb << 20,
        spare_disk_bytes=settings.sandboxes.reserved_disk_mb << 20,
        is_shared=bool(settings.cluster.catalog_url),
        server_socket=server_socket,
    )


def _choose_resolv_conf(settings: NetworkSettings, root: Path) -> ResolvConf:
    if settings.dns_servers:
        return ResolvConf(settings.dns_servers)
    conf = host_resolv_conf(root)
    permitted = [
        server
        for server in conf.servers
        if settings.detect
        or is_public(server)
        or any(server in network for network in settings.allowed_private_ranges)
    ]
    return ResolvConf(permitted, conf.other_lines)
