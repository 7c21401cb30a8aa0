"""Adds, keeps, reports and removes a home's rules in other firewalls. Everything here blocks."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aenv_core.host.programs import find_program
from aenv_core.model.node import Finding
from aenv_core.network import nftables
from aenv_core.network.foreign import chains, legacy
from aenv_core.network.foreign.legacy import LegacyTable
from aenv_core.network.foreign.programs import call
from aenv_core.network.foreign.tables import Table, table_names
from aenv_core.network.layout import LINK_PREFIX, link_prefix

logger = logging.getLogger(__name__)

_FIREWALLD, _FIREWALL_CMD = "inet firewalld", "firewall-cmd"
_TRUST = f"{_FIREWALL_CMD} --permanent --zone=trusted --add-interface={LINK_PREFIX}+"
# Reading a large rule set that keeps changing, as Kubernetes' does, takes at most this much time.
_BUSY_SHARE = 0.1
_RETRY_SECONDS = 5


class Openings:
    def __init__(self, instance: str) -> None:
        self._prefix = link_prefix(instance)
        self._generation: int | None = None
        self._next_look = 0.0
        self._troubles: list[Finding] = []

    def install(self, say: Callable[[str], None]) -> None:
        """Logs what it cannot do, since sandboxes may still need no network."""
        generation = nftables.generation()
        self._update(say, with_nftables=True)
        self._generation = generation

    def repair(self) -> None:
        """A reload of a firewall removes our rules, and Docker may start after us."""
        if (began := time.monotonic()) < self._next_look:
            return
        generation = nftables.generation()
        self._update(
            logger.info, with_nftables=generation != self._generation or bool(self._troubles)
        )
        self._generation = generation
        pause = min((time.monotonic() - began) / _BUSY_SHARE, _RETRY_SECONDS)
        self._next_look = began + (_RETRY_SECONDS if self._troubles else pause)

    def remove(self) -> None:
        troubles: list[Finding] = []
        for table in _tables(troubles, with_nftables=True):
            with _noting(troubles, table.title):
                if self._is_in_firewalld_zone(table):
                    call(_FIREWALL_CMD, "--zone=trusted", f"--remove-interface={self._prefix}+")
                self._apply(table, {})
        for trouble in troubles:
            logger.warning("%s", trouble.message)

    def examine(self) -> list[Finding]:
        """Changes nothing."""
        findings: list[Finding] = []
        for table in _tables(findings, with_nftables=True):
            if not _points(table):
                continue
            if _is_locked(table) and not _takes_orders(table):
                message = f"Only its owner can change {table.title}, which cuts sandboxes off"
                findings.append(Finding("warning", message, _cure(table.title)))
            else:
                findings.append(Finding("ok", self._notice(table)))
        return findings

    def _update(self, say: Callable[[str], None], *, with_nftables: bool) -> None:
        troubles: list[Finding] = []
        for table in _tables(troubles, with_nftables=with_nftables):
            with _noting(troubles, table.title):
                if self._open(table):
                    say(self._notice(table))
        for trouble in troubles:
            if trouble not in self._troubles:
                logger.warning("%s: %s", trouble.message, trouble.cure)
        self._troubles = troubles

    def _open(self, table: Table | LegacyTable) -> bool:
        """Returns whether it added anything."""
        points = _points(table)
        if not (points and _takes_orders(table)):
            return self._apply(table, points)
        if self._is_in_firewalld_zone(table):
            return False
        call(_FIREWALL_CMD, "--zone=trusted", f"--add-interface={self._prefix}+")
        return True

    def _apply(self, table: Table | LegacyTable, points: chains.Points) -> bool:
        plan = chains.plan(table.chains, points, self._prefix)
        if plan.additions or plan.removals:
            table.apply(plan, self._prefix)
        return bool(plan.additions)

    def _is_in_firewalld_zone(self, table: Table | LegacyTable) -> bool:
        return _takes_orders(table) and _is_trusted(table, self._prefix)

    def _notice(self, table: Table | LegacyTable) -> str:
        return (
            f"Packets are dropped by default in {table.title}, so serving keeps rules there "
            f"that accept those of its own links, {self._prefix}*"
        )


def _tables(troubles: list[Finding], *, with_nftables: bool) -> Iterator[Table | LegacyTable]:
    names: list[str] = []
    if with_nftables:
        with _noting(troubles, "the host's firewall"):
            names += table_names()
    for name in names:
        with _noting(troubles, f"the firewall table `{name}`"):
            yield Table(name)
    with _noting(troubles, LegacyTable.title):
        if legacy.is_in_use():
            yield LegacyTable()


def _points(table: Table | LegacyTable) -> chains.Points:
    if not _is_firewalld(table):
        return table.points()
    # firewalld also rejects by the link that a packet leaves on, well before its last rule.
    return {} if _is_trusted(table, LINK_PREFIX) else chains.beginnings(table.chains)


def _is_firewalld(table: Table | LegacyTable) -> bool:
    return isinstance(table, Table) and table.name == _FIREWALLD


def _takes_orders(table: Table | LegacyTable) -> bool:
    """firewalld is asked where it can be, since from 2.2 it locks its table."""
    return _is_firewalld(table) and find_program(_FIREWALL_CMD) is not None


def _is_trusted(table: Table | LegacyTable, prefix: str) -> bool:
    lines = table.listing.splitlines() if isinstance(table, Table) else []
    return any(f'iifname "{prefix}*"' in line and "_trusted" in line for line in lines)


def _is_locked(table: Table | LegacyTable) -> bool:
    return isinstance(table, Table) and "\n\tflags owner" in table.listing


def _cure(title: str) -> str:
    if _FIREWALLD in title:
        return f"on the host, run `{_TRUST} && {_FIREWALL_CMD} --reload`"
    return f"make sure that it accepts packets from and to the links {LINK_PREFIX}*"


@contextmanager
def _noting(troubles: list[Finding], title: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        message = f"Cannot read or change {title}, which may cut sandboxes off ({error})"
        troubles.append(Finding("warning", message, _cure(title)))
