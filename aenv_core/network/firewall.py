"""A home's changes to the host's own network. Everything here blocks."""

import logging
import socket
import time
from collections.abc import Callable
from ipaddress import IPv4Network

from aenv_core.network import forwarding, nftables, routes, rules
from aenv_core.network.access import HostAccess
from aenv_core.network.foreign.accept_rules import AcceptRules
from aenv_core.network.layout import NetworkLayout
from aenv_core.settings.network import NetworkSettings

_LINK_CHECK_SECONDS = 3
# A new link may get its routes only later, as by DHCP.
_NEW_LINK_SECONDS = 60

logger = logging.getLogger(__name__)


class Firewall:
    """Installs a home's rules, route and forwarding, and puts back what other programs remove."""

    def __init__(
        self,
        settings: NetworkSettings,
        instance: str,
        access: HostAccess,
        in_use: IPv4Network | None,
    ) -> None:
        """`in_use` is the range that running sandboxes have, which then cannot change."""
        addresses = in_use or routes.claim_range(
            instance, settings.address_pools, access.reserved_ranges, access.range_prefix
        )
        if addresses.prefixlen > access.range_prefix:
            logger.warning(
                "Running sandboxes keep the range %s, which may be too small for "
                "sandboxes.max_count: restart the server once while none runs",
                addresses,
            )
        self.layout = NetworkLayout(instance, addresses, routes.default_mtu(routes.host_routes()))
        self._access = access
        self._enabled_links: set[str] = set()
        self._accept_rules = AcceptRules(instance)
        self._non_forwarding: set[str] = set()
        self._next_link_check = self._links_new_until = 0.0

    def install(self, say: Callable[[str], None]) -> None:
        routes.hold_range(self.layout.instance, self.layout.addresses)
        nftables.run(rules.host_rules(self.layout, self._access))
        self._non_forwarding = _non_forwarding_links()
        self._enable(forwarding.routed_non_forwarding(routes.host_routes()), say)
        self._accept_rules.install(say)

    def _enable(self, links: list[str], say: Callable[[str], None]) -> None:
        self._enabled_links = forwarding.enable_links(self._enabled_links.union(links))
        self._non_forwarding -= self._enabled_links
        if links:
            say(forwarding.notice(links))

    def repair(self) -> None:
        """Reloading the host's own firewall often flushes every table, ours too."""
        tables = (rules.host_table(self.layout.instance), forwarding.TABLE)
        if not all(map(nftables.has_table, tables)):
            logger.warning("The sandboxes' firewall rules were removed; putting them back")
            self.install(logger.info)
        routes.hold_range(self.layout.instance, self.layout.addresses)
        self._accept_rules.repair()
        self._enable_new_links()

    def _enable_new_links(self) -> None:
        """Let a new link, such as a VPN's, forward. Routes may be many, so they are seldom read."""
        if (now := time.monotonic()) < self._next_link_check:
            return
        self._next_link_check = now + _LINK_CHECK_SECONDS
        earlier, self._non_forwarding = self._non_forwarding, _non_forwarding_links()
        if self._non_forwarding - earlier:
            self._links_new_until = now + _NEW_LINK_SECONDS
        is_due = self._non_forwarding and now < self._links_new_until
        if is_due and (links := forwarding.routed_non_forwarding(routes.host_routes())):
            self._enable(links, logger.info)


def _non_forwarding_links() -> set[str]:
    """The links that do not forward, whether or not they have routes."""
    return set(forwarding.non_forwarding(name for _, name in socket.if_nameindex()))
