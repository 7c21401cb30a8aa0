"""The network's part of `aenv doctor`, `aenv setup` and `aenv teardown`. Everything here blocks."""

import socket
import time
from collections.abc import Callable
from ipaddress import IPv4Network
from pathlib import Path

from aenv_core.host.descriptors import closing_fd
from aenv_core.host.namespaces import entered_network, new_network
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.model.node import Finding
from aenv_core.network import forwarding, nftables, routes, rules, slots
from aenv_core.network.access import HostAccess, find_access
from aenv_core.network.foreign.accept_rules import AcceptRules
from aenv_core.network.gate.client import stop_gate
from aenv_core.network.layout import SLOT_INDEXES, NetworkLayout, link_prefix
from aenv_core.network.namespace_store import remove_namespace_store
from aenv_core.network.proposals import proposal_path, propose, write_proposal
from aenv_core.network.service import network_folder
from aenv_core.settings.schema import Settings

_LINK_REMOVAL_SECONDS = 3.0


def probe_network(settings: Settings, host: Host) -> list[Finding]:
    try:
        access = find_access(settings, host.home)
        _try_network(host, access)
    except SetupError as error:
        message, _, cure = str(error).rpartition(": ")
        return [Finding("failure", message, cure)]
    except PermissionError as error:
        cure = "run as root; in a container, a privileged one"
        return [Finding("failure", f"Cannot make a network namespace ({error})", cure)]
    except OSError as error:
        cure = "use a kernel with veth, conntrack (with netlink) and nftables' NAT, fib and reject"
        return [Finding("failure", f"Cannot make a sandbox's network ({error})", cure)]
    findings = [Finding("ok", "Network namespaces, veth and nftables work"), *access.findings]
    if not routes.free_ranges(
        host.instance, settings.network.address_pools, access.reserved_ranges, access.range_prefix
    ):
        message = f"The host's routes leave no free /{access.range_prefix} for sandboxes"
        findings.append(Finding("failure", message, "add an unused range to network.address_pools"))
    return findings + AcceptRules(host.instance).examine()


def setup_network(settings: Settings, host: Host, say: Callable[[str], None]) -> None:
    """Proposes upstreams, and says what serving will do: each start adds the rules anew."""
    path, is_unset = proposal_path(host.home), settings.packages.upstreams is None
    is_due = settings.network.detect and is_unset and not path.exists()
    if is_due and (upstreams := propose(Path("/"), settings.images.debian_mirror)):
        write_proposal(host.home, upstreams)
        say(f"Proposed this host's package mirrors in {path}. Edit that file to change them.")
    for finding in (
        *find_access(settings, host.home).findings,
        *AcceptRules(host.instance).examine(),
    ):
        say(f"{finding.message}: {finding.cure}" if finding.cure else finding.message)
    if links := forwarding.routed_non_forwarding(routes.host_routes()):
        say(forwarding.notice(links))


def teardown_network(host: Host) -> None:
    stop_gate(host.instance)
    remove_namespace_store(network_folder(host))
    # The kernel removes the links of many dead namespaces far faster than we can delete them.
    deadline = time.monotonic() + _LINK_REMOVAL_SECONDS
    while _links(host) and time.monotonic() < deadline:
        time.sleep(0.02)
    for link in _links(host):
        slots.delete_link(link)
    routes.release_ranges(host.instance)
    AcceptRules(host.instance).remove()
    if nftables.has_table(table := rules.host_table(host.instance)):
        nftables.run(nftables.remove_table(table))
    forwarding.restore_links()


def _links(host: Host) -> list[str]:
    prefix = link_prefix(host.instance)
    return [name for _, name in socket.if_nameindex() if name.startswith(prefix)]


def _try_network(host: Host, access: HostAccess) -> None:
    """Do all that a sandbox's network needs, with an empty namespace standing in for the host."""
    layout = NetworkLayout(host.instance, IPv4Network("10.0.0.0/18"), 1500)
    with closing_fd(new_network()) as fake_host, entered_network(fake_host):
        nftables.run(rules.host_rules(layout, access))
        with closing_fd(slots.build(layout, SLOT_INDEXES[0], access)) as namespace:
            slots.clear(namespace, force=True)
