"""Sorts what the last server left into connections to go on with, and calls that were cut."""

import asyncio
import os
import re
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_core.restarts import tcp
from aenv_core.restarts.keeper import KeptSockets, SocketKeeper
from aenv_core.restarts.ledger import NOT_STARTED, ConnectionLedger, LedgerEntry

_ID = re.compile(rb"(?<![a-z2-7])[a-z2-7]{20}(?:0[0-9]{1,2})?(?![a-z2-7])")
# The time that a client has to read what was written before its stream was cut.
UNREAD_SECONDS = 3600


def ids_in(text: bytes) -> set[str]:
    """Every word in a request that has the form of a sandbox's or a member's id."""
    return {found.decode() for found in _ID.findall(text)}


def inode_of(descriptor: int) -> int:
    return os.fstat(descriptor).st_ino


@dataclass
class Interruption:
    """What a restart did to one sandbox's calls."""

    lost_a_call: bool = False
    commands: dict[int, int] = field(default_factory=dict)
    """By pid, for each command whose stream was cut: how many bytes of output a client has."""

    def add(self, other: "Interruption") -> None:
        self.lost_a_call |= other.lost_a_call
        for pid, position in other.commands.items():
            self.commands[pid] = max(position, self.commands.get(pid, 0))


@dataclass
class Restart:
    """What a starting node is told about the restart that has just happened."""

    is_known: bool = False
    """Whether `interruptions` is complete. If not, any call may have been cut or refused."""
    interruptions: dict[str, Interruption] = field(
        default_factory=lambda: defaultdict(Interruption)
    )
    caught_up: asyncio.Event | None = None
    """Set once the calls that waited, such as renewals, have had their turn."""
    away_since: float = 0
    """The monotonic time from which no server ran, or an earlier one if that is unknown."""


class Handover:
    """Compares the ledger with the kernel's byte counts, to tell what became of each connection."""

    def __init__(self, keeper: SocketKeeper, kept: KeptSockets) -> None:
        self.keeper = keeper
        self.ledger = ConnectionLedger(kept.ledger)
        is_known = self.ledger.is_complete and kept.listener is not None
        self.restart = Restart(is_known, caught_up=asyncio.Event(), away_since=kept.away_since)
        self._idle: list[socket.socket] = []
        self._ended: list[socket.socket] = []
        self._cut: list[socket.socket] = []
        self._entries = self.ledger.entries()
        connections = {inode_of(each.fileno()): each for each in kept.connections}
        for entry in self._entries:
            self._examine(entry, connections.pop(entry.inode, None))
        self._cut += connections.values()

    def _examine(self, entry: LedgerEntry, connection: socket.socket | None) -> None:
        written = tcp.bytes_written(connection) if connection else 0
        if not entry.has_replied(written):
            self._note_cut(entry, written)
            self._cut += filter(None, [connection])
        elif not connection:
            return
        elif not entry.is_reusable:
            self._ended.append(connection)
        elif tcp.bytes_read(connection) - entry.read <= (0 if tcp.is_open(connection) else 1):
            self._idle.append(connection)
        else:
            self.restart.is_known = False  # the server died between a read and its entry
            self._cut.append(connection)

    def _note_cut(self, entry: LedgerEntry, written: int) -> None:
        pid, position = entry.command_position(written)
        for sandbox_id in ids_in(entry.text):
            cut = Interruption(not pid or position == NOT_STARTED, {pid: position} if pid else {})
            self.restart.interruptions[sandbox_id].add(cut)

    def finish(self) -> list[socket.socket]:
        """Clear the ledger, and return the idle connections. First save `restart` in records."""
        for entry in self._entries:
            self.ledger.free(entry)
        for connection in self._ended:
            self.end(connection)
        return self._idle

    async def reset_cut_connections(self) -> None:
        """Call this once the server is ready: after a reset, E2B's SDK checks health for 5 s."""

        async def reset(connection: socket.socket) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(UNREAD_SECONDS):
                    await tcp.until_sent(connection)
            tcp.end_by_reset(connection)
            self.end(connection)

        await asyncio.gather(*map(reset, self._cut))

    def end(self, connection: socket.socket) -> None:
        self.keeper.release(inode_of(connection.fileno()))
        connection.close()
