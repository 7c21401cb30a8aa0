"""What the last server left: connections to go on with, and calls that its end has cut."""

import asyncio
import os
import re
import socket
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_core.restarts import tcp
from aenv_core.restarts.keeper import Keeper, Kept
from aenv_core.restarts.ledger import NOT_STARTED, Entry, Ledger

_ID = re.compile(rb"(?<![a-z2-7])[a-z2-7]{20}(?![a-z2-7])")
# For a client to read what was written before its stream was cut.
_UNREAD_SECONDS = 3600


def ids_in(text: bytes) -> set[str]:
    """All in a request that may be a sandbox's id, whichever frontend it is for."""
    return {found.decode() for found in _ID.findall(text)}


def inode_of(descriptor: int) -> int:
    return os.fstat(descriptor).st_ino


@dataclass
class Interruption:
    """What a restart did to one sandbox's calls."""

    lost_a_call: bool = False
    commands: dict[int, int] = field(default_factory=dict)
    """Those whose streams were cut: by pid, how much of its output a client has."""


@dataclass
class Restart:
    """What a node is told of the restart before it."""

    is_known: bool = False
    """Otherwise any call may have been cut or refused."""
    interruptions: dict[str, Interruption] = field(
        default_factory=lambda: defaultdict(Interruption)
    )
    caught_up: asyncio.Event | None = None
    """Set once the calls that waited, such as renewals, have had their turn."""


class Handover:
    def __init__(self, keeper: Keeper, kept: Kept) -> None:
        self.keeper = keeper
        self.ledger = Ledger(kept.ledger)
        is_known = self.ledger.is_complete and kept.listener is not None
        self.restart = Restart(is_known, caught_up=asyncio.Event())
        self._idle: list[socket.socket] = []
        self._ended: list[socket.socket] = []
        self._cut: list[socket.socket] = []
        self._entries = self.ledger.entries()
        connections = {inode_of(each.fileno()): each for each in kept.connections}
        for entry in self._entries:
            self._examine(entry, connections.pop(entry.inode, None))
        self._cut += connections.values()

    def _examine(self, entry: Entry, connection: socket.socket | None) -> None:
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
            self.restart.is_known = False  # it was killed with a request just read
            self._cut.append(connection)

    def _note_cut(self, entry: Entry, written: int) -> None:
        pid, position = entry.command_position(written)
        for sandbox_id in ids_in(entry.text):
            interruption = self.restart.interruptions[sandbox_id]
            interruption.lost_a_call |= not pid or position == NOT_STARTED
            if pid:
                interruption.commands[pid] = max(position, interruption.commands.get(pid, 0))

    def finish(self) -> list[socket.socket]:
        """Clears the ledger, once the records have what it told. Gives the idle connections."""
        for entry in self._entries:
            self.ledger.free(entry)
        for connection in self._ended:
            self.end(connection)
        return self._idle

    async def reset_cut_connections(self) -> None:
        """Only once the server is ready: E2B's SDK then checks its health, for five seconds."""

        async def reset(connection: socket.socket) -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNREAD_SECONDS):
                    await tcp.until_sent(connection)
            tcp.end_by_reset(connection)
            self.end(connection)

        await asyncio.gather(*map(reset, self._cut))

    def end(self, connection: socket.socket) -> None:
        self.keeper.release(inode_of(connection.fileno()))
        connection.close()
