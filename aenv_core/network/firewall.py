"""A home's rules, route and forwarding on the host. Everything here blocks."""

import logging
from collections.abc import Callable
from ipaddress import IPv4Network

from aenv_core.network import forwarding, nftables, routes, rules
from aenv_core.network.access import Access
from aenv_core.network.foreign.openings import Openings
from aenv_core.network.layout import Layout
from aenv_core.settings.network import NetworkSettings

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

    def install(self, say: Callable[[str], None]) -> None:
        routes.hold_range(self.layout.instance, self.layout.addresses)
        nftables.run(rules.host_rules(self.layout, self._access))
        closed = forwarding.closed_links(routes.host_routes())
        self._opened_links = forwarding.open_links(self._opened_links.union(closed))
        if closed:
            say(forwarding.notice(closed))
        self._openings.install(say)

    def repair(self) -> None:
        """Reloading the host's own firewall often flushes every table, ours too."""
        tables = (rules.host_table(self.layout.instance), forwarding.TABLE)
        if not all(map(nftables.has_table, tables)):
            logger.warning("The sandboxes' firewall rules were removed; putting them back")
            self.install(logger.info)
        routes.hold_range(self.layout.instance, self.layout.addresses)
        self._openings.repair()
