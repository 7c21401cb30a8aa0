"""The rule sets. Only parsed addresses, numbers and our own names are ever written into them.

A slot translates its guest's address and enforces that sandbox's egress setting. The host's table
holds the operator's policy, so that a change of settings reaches every sandbox in one step.
IPv6 is switched off in the slots and on their links.
"""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, collapse_addresses

from aenv_core.model.network import Egress
from aenv_core.network.access import Access
from aenv_core.network.layout import GUEST, INNER_LINK, LINK_PREFIX, UPLINK, Layout, link_prefix
from aenv_core.network.nftables import remove_table
from aenv_core.network.ranges import NON_PUBLIC

_REFUSE = """
    chain refuse {
        meta l4proto tcp reject with tcp reset
        reject
    }"""


def host_table(instance: str) -> str:
    return f"aenv_{instance}"


def host_rules(layout: Layout, access: Access) -> str:
    ours = f'"{link_prefix(layout.instance)}*"'
    # Exceptions name the address that the sandbox asked for. The host may rewrite it, as
    # Kubernetes does for its resolver.
    exceptions = [
        f"ct original ip daddr {_set(access.allowed_ranges)} accept"
        if access.allowed_ranges
        else "",
        *(
            f"meta l4proto {{ tcp, udp }} ct original ip daddr {server} "
            "ct original proto-dst 53 accept"
            for server in access.resolvers
        ),
        *(
            f"meta l4proto tcp ct original ip daddr {address} ct original proto-dst {port} accept"
            for address, port in access.mirrors
        ),
    ]
    exception_rules = "\n".join(exceptions)
    return f"""
{remove_table(host_table(layout.instance))}
table ip {host_table(layout.instance)} {{
    {_REFUSE}
    chain exceptions {{
        {exception_rules}
    }}
    chain to_host {{
        ct direction reply accept
        ct state related accept
        ip daddr {layout.addresses} goto refuse
        jump exceptions
        goto refuse
    }}
    chain outbound {{
        ct state invalid drop
        oifname "{LINK_PREFIX}*" goto refuse
        jump exceptions
        ip daddr {_set(NON_PUBLIC)} goto refuse
        ct status dnat goto refuse
    }}
    chain inbound {{
        ct direction reply accept
        ct state invalid drop
        goto refuse
    }}
    chain prerouting {{
        type filter hook prerouting priority raw
        iifname {ours} fib saddr . iif oif missing drop
    }}
    chain input {{
        type filter hook input priority filter - 10
        iifname {ours} goto to_host
    }}
    chain forward {{
        type filter hook forward priority filter - 10
        iifname {ours} goto outbound
        oifname {ours} goto inbound
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        ip saddr {layout.addresses} iifname {ours} masquerade
    }}
}}
"""


def slot_rules(layout: Layout, address: IPv4Address) -> str:
    return f"""
table ip aenv {{
    {_REFUSE}
    chain egress {{
    }}
    chain outbound {{
        ip saddr != {GUEST.ip} drop
        ct direction original jump egress
        accept
    }}
    chain input {{
        type filter hook input priority filter
        goto refuse
    }}
    chain forward {{
        type filter hook forward priority filter
        ct state invalid drop
        iifname "{INNER_LINK}" oifname "{UPLINK}" goto outbound
        # The rest of a connection to the slot's last guest is not for this one to see.
        ct state new tcp flags & (syn | ack) != syn goto refuse
        iifname "{UPLINK}" oifname "{INNER_LINK}" ct status snat,dnat accept
        goto refuse
    }}
    chain prerouting {{
        type nat hook prerouting priority dstnat
        iifname "{UPLINK}" ip saddr {layout.host_address} dnat to {GUEST.ip}
    }}
    chain postrouting {{
        type nat hook postrouting priority srcnat
        oifname "{UPLINK}" snat to {address}
    }}
}}
"""


def egress_rules(egress: Egress) -> str:
    """Judge every packet of what the sandbox began, so a change also cuts open connections."""
    commands = "flush chain ip aenv egress\n"
    if not egress.internet:
        commands += "add rule ip aenv egress goto refuse\n"
    return commands


def _set(networks: Iterable[IPv4Network]) -> str:
    return "{ " + ", ".join(map(str, collapse_addresses(networks))) + " }"
