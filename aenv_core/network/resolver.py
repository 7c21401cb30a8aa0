"""The host's real DNS servers."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

# A stub on loopback is out of a sandbox's reach. The later files name what such stubs ask.
_FILES = (
    "etc/resolv.conf",
    "run/systemd/resolve/resolv.conf",
    "run/NetworkManager/no-stub-resolv.conf",
    "run/dnsmasq/resolv.conf",
)


@dataclass(frozen=True)
class Resolver:
    servers: Sequence[IPv4Address]
    other_lines: Sequence[str] = ()

    def render(self) -> bytes:
        lines = [*(f"nameserver {server}" for server in self.servers), *self.other_lines]
        return "".join(f"{line}\n" for line in lines).encode()


def host_resolver(root: Path) -> Resolver:
    for name in _FILES:
        with contextlib.suppress(OSError):
            resolver = _parse((root / name).read_text(errors="replace"))
            if resolver.servers:
                return resolver
    return Resolver([])


def _parse(text: str) -> Resolver:
    servers, other_lines = [], []
    for line in text.splitlines():
        match line.split():
            case ["nameserver", address, *_]:
                # Sandboxes have no IPv6.
                with contextlib.suppress(ValueError):
                    server = IPv4Address(address)
                    if not (server.is_loopback or server.is_unspecified):
                        servers.append(server)
            case ["search" | "domain" | "options", _, *_] as words:
                other_lines.append(" ".join(words))
    return Resolver(list(dict.fromkeys(servers)), other_lines)
