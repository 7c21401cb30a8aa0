"""A home's rules, route and forwarding on the host. Everything here blocks."""

import logging
import socket
import time
from collections.abc import Callable
from ipaddress import IPv4Network

from aenv_core.network import forwarding, nftables, routes, rules
from aenv_core.network.access import Access
from aenv_core.network.foreign.openings import Openings
from aenv_core.network.layout import Layout
from aenv_core.settings.network import NetworkSettings

_LINK_LOOK_SECONDS = 3
# A new link may get its routes only later, as by DHCP.
_NEW_LINK_SECONDS = 60

logger = logging.getLogger(__name__)


class Firewall:
    def __init__(
        self,
        settings: NetworkSettings,
        instance: str,
        access: Access,
        in_use: IPv4Network | None,
    ) -> None:
        """`in_use` is the range that running sandboxes have, which then cannot change."""
        addresses = in_use or routes.claim_range(instance, settings.address_pools, access.needed)
        self.layout = Layout(instance, addresses, routes.default_mtu(routes.host_routes()))
        self._access = access
        self._opened_links: set[str] = set()
        self._openings = Openings(instance)
        self._closed_links: set[str] = set()
        self._next_link_look = self._links_new_until = 0.0

    def install(self, say: Callable[[str], None]) -> None:
        routes.hold_range(self.layout.instance, self.layout.addresses)
        nftables.run(rules.host_rules(self.layout, self._access))
        closed = _closed_links()
        self._closed_links = closed - self._open(forwarding.closed_links(routes.host_routes()), say)
        self._openings.install(say)

    def _open(self, links: list[str], say: Callable[[str], None]) -> set[str]:
        self._opened_links = forwarding.open_links(self._opened_links.union(links))
        if links:
            say(forwarding.notice(links))
        return self._opened_links

    def repair(self) -> None:
        """Reloading the host's own firewall often flushes every table, ours too."""
        tables = (rules.host_table(self.layout.instance), forwarding.TABLE)
        if not all(map(nftables.has_table, tables)):
            logger.warning("The sandboxes' firewall rules were removed; putting them back")
            self.install(logger.info)
        routes.hold_range(self.layout.instance, self.layout.addresses)
        self._openings.repair()
        self._open_new_links()

    def _open_new_links(self) -> None:
        """Such as a VPN's. The routes are read only after a change, since there may be many."""
        if (now := time.monotonic()) < self._next_link_look:
            return
        self._next_link_look = now + _LINK_LOOK_SECONDS
        earlier, self._closed_links = self._closed_links, _closed_links()
        if self._closed_links - earlier:
            self._links_new_until = now + _NEW_LINK_SECONDS
        is_due = self._closed_links and now < self._links_new_until
        if is_due and (closed := forwarding.closed_links(routes.host_routes())):
            self._closed_links -= self._open(closed, logger.info)


def _closed_links() -> set[str]:
    """With or without routes."""
    return set(forwarding.closed_among(name for _, name in socket.if_nameindex()))
