"""Finds other firewalls that drop the sandboxes' packets. No rule of ours can overrule them."""

import shutil
import subprocess
from pathlib import Path

from aenv_core.model.node import Finding
from aenv_core.network import nftables
from aenv_core.network.layout import LINK_PREFIX


def find_blocking_firewalls() -> list[Finding]:
    try:
        return [*_nftables_conflicts(), *_legacy_conflicts()]
    except (OSError, ValueError) as error:
        cure = f"make sure that it lets packets be forwarded from and to the links {LINK_PREFIX}*"
        return [Finding("warning", f"Cannot read the host's firewall ({error})", cure)]


def _nftables_conflicts() -> list[Finding]:
    findings = []
    chains = nftables.listing("chains", "chain")
    for chain in chains:
        family, table, name = chain["family"], chain["table"], chain["name"]
        if chain.get("hook") != "forward" or family not in ("ip", "inet"):
            continue
        # firewalld's policy is to accept, and its last rule rejects.
        if chain.get("policy") != "drop" and table != "firewalld":
            continue
        if f'"{LINK_PREFIX}*"' in nftables.run(f"list table {family} {table}"):
            continue
        if table == "firewalld":
            cure = f"run `firewall-cmd --zone=trusted --add-interface={LINK_PREFIX}+`"
        elif (table, name) == ("filter", "FORWARD"):
            has_docker = any(other["name"] == "DOCKER-USER" for other in chains)
            cure = _iptables_cure("iptables", has_docker)
        else:
            commands = (
                f"nft 'insert rule {family} {table} {name} {side} \"{LINK_PREFIX}*\" accept'"
                for side in ("iifname", "oifname")
            )
            cure = f"run `{' && '.join(commands)}`"
        findings.append(_conflict(f"{family} {table} {name}", cure))
    return findings


def _legacy_conflicts() -> list[Finding]:
    tables = Path("/proc/thread-self/net/ip_tables_names")
    program = shutil.which("iptables-legacy")
    if not program or not tables.exists() or "filter" not in tables.read_text().split():
        return []
    rules = subprocess.run([program, "-w", "5", "-S"], capture_output=True, text=True).stdout
    if "-P FORWARD DROP" not in rules or f"{LINK_PREFIX}+" in rules:
        return []
    return [_conflict("FORWARD", _iptables_cure("iptables-legacy", "DOCKER-USER" in rules))]


def _iptables_cure(program: str, has_docker: bool) -> str:
    chain = "DOCKER-USER" if has_docker else "FORWARD"
    commands = (f"{program} -I {chain} {side} {LINK_PREFIX}+ -j ACCEPT" for side in ("-i", "-o"))
    return f"run `{' && '.join(commands)}`"


def _conflict(chain: str, cure: str) -> Finding:
    message = f"The firewall chain {chain} drops forwarded packets, so sandboxes have no internet"
    return Finding("warning", message, cure)
