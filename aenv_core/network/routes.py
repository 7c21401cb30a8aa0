"""The host's routes, and a home's claim on a range of addresses.

A claim is an `unreachable` route whose metric is the home's instance number. So the routing table
itself lists all claims, and a packet for a slot that is gone never leaves the host.
"""

import contextlib
import random
import socket
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network

from pyroute2 import IPRoute
from pyroute2.netlink.rtnl import rt_type

from aenv_core.host import _netlink as netlink
from aenv_core.model.errors import SetupError
from aenv_core.network.layout import link_prefix
from aenv_core.settings.network import RANGE_PREFIX, WIDE_RANGE_PREFIX

_DEFAULT_MTU = 1500
# VPNs replace the default route by a few very wide routes, which do not show what is in use.
_WIDEST_REAL_PREFIX = 8


@dataclass(frozen=True)
class Route:
    network: IPv4Network
    links: tuple[str, ...]
    metric: int
    unreachable: bool
    mtu: int | None

    @property
    def is_default(self) -> bool:
        return self.network.prefixlen < _WIDEST_REAL_PREFIX

    def is_claim_of(self, instance: str) -> bool:
        return (
            self.unreachable
            and self.metric == _metric(instance)
            and self.network.prefixlen in (RANGE_PREFIX, WIDE_RANGE_PREFIX)
        )


def host_routes() -> list[Route]:
    """The IPv4 routes of every table. Fails in a thread that runs an event loop."""
    with IPRoute() as iproute:
        messages = list(iproute.route("dump", family=socket.AF_INET))
    names = dict(socket.if_nameindex())
    routes = []
    for message in messages:
        hops = [hop["oif"] for hop in message.get_attr("RTA_MULTIPATH") or ()]
        indexes = hops or [message.get_attr("RTA_OIF")]
        links = tuple(names[index] for index in indexes if index in names)
        if any(indexes) and not links:  # the route has since gone with its link
            continue
        routes.append(
            Route(
                network=IPv4Network((message.get_attr("RTA_DST") or 0, message["dst_len"])),
                links=links,
                metric=message.get_attr("RTA_PRIORITY") or 0,
                unreachable=message["type"] == rt_type["unreachable"],
                mtu=message.get_nested("RTA_METRICS", "RTAX_MTU"),
            )
        )
    return routes


def default_mtu(routes: Sequence[Route]) -> int:
    """The smallest MTU on the way out, so that no sandbox depends on path MTU discovery."""
    with IPRoute() as iproute:
        sizes = [
            route.mtu or iproute.link("get", ifname=link)[0].get_attr("IFLA_MTU")
            for route in routes
            if route.is_default
            for link in route.links
            if link != "lo"
        ]
    return int(min(sizes, default=_DEFAULT_MTU))


def free_ranges(
    instance: str, pools: Sequence[IPv4Network], avoid: Collection[IPv4Network], prefix: int
) -> list[IPv4Network]:
    """Ranges that overlap nothing but this home's own routes, best first."""
    routes = host_routes()
    held = {route.network for route in routes if route.is_claim_of(instance)}
    taken = {
        route.network
        for route in routes
        if not route.is_default
        and not route.is_claim_of(instance)
        and not any(link.startswith(link_prefix(instance)) for link in route.links)
    }
    # Other homes have a route for each slot; their claims cover those routes.
    blocks = {n.supernet(new_prefix=min(n.prefixlen, prefix)) for n in taken.union(avoid)}
    free: list[IPv4Network] = []
    for pool in pools:
        candidates = list(pool.subnets(new_prefix=prefix)) if pool.prefixlen <= prefix else []
        # Homes that start at the same moment then seldom try the same range.
        random.shuffle(candidates)
        free += [c for c in candidates if not any(c.overlaps(block) for block in blocks)]
    return sorted(free, key=lambda candidate: candidate not in held)


def claim_range(
    instance: str, pools: Sequence[IPv4Network], avoid: Collection[IPv4Network], prefix: int
) -> IPv4Network:
    while candidates := free_ranges(instance, pools, avoid, prefix):
        release_ranges(instance, keep=candidates[0])
        hold_range(instance, candidates[0])
        # Of two homes that took the same range, at least the later home sees the other here.
        if candidates[0] in free_ranges(instance, pools, avoid, prefix):
            return candidates[0]
        release_ranges(instance)
    raise SetupError(
        f"the host's routes leave no free /{prefix} for sandboxes: "
        "add an unused range to network.address_pools"
    )


def hold_range(instance: str, addresses: IPv4Network) -> None:
    with contextlib.suppress(FileExistsError):
        netlink.send(netlink.add_unreachable_route(addresses, _metric(instance)))


def release_ranges(instance: str, keep: IPv4Network | None = None) -> None:
    for route in host_routes():
        if route.is_claim_of(instance) and route.network != keep:
            netlink.send(netlink.delete_unreachable_route(route.network, route.metric))


def _metric(instance: str) -> int:
    return int(instance, 16)
