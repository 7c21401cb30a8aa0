"""Verifiers take turns, so that together they never ask for more CPUs than there are."""

import asyncio
import time
from collections.abc import Hashable
from typing import NamedTuple

from aenv_core.host.shared import SharedCounts, locked
from aenv_core.peers.calls import Peers

_HELD, _WAITING_SINCE = range(2)
_PARTS_OF_A_CPU = 1_000_000
_POLL_SECONDS = 0.01


class _Place(NamedTuple):
    parts: int
    called: asyncio.Event
    since: int


class Turns:
    """The line is the node's: each worker shows the others what it holds, and who comes first."""

    def __init__(self, cpus: float, peers: Peers) -> None:
        self._parts = round(cpus * _PARTS_OF_A_CPU)
        self._peers = peers
        self._shared = SharedCounts(peers.worker, "turns", 2)
        self._held: dict[Hashable, int] = {}
        self._line: dict[Hashable, _Place] = {}
        self._poll: asyncio.TimerHandle | None = None
        self._show()

    def waiting(self) -> int:
        return len(self._line)

    def would_wait(self, cpus: float) -> bool:
        parts = round(cpus * _PARTS_OF_A_CPU)
        return bool(self._line) or not self._is_next(parts, time.monotonic_ns())

    def _is_next(self, parts: int, since: int) -> bool:
        """One that asks for more than the host has goes alone."""
        firsts = self._shared.column(_WAITING_SINCE)
        if any(0 < firsts[number] < since for number in self._peers.present_others()):
            return False
        held = self._shared.total(_HELD)
        return not held or held + parts <= self._parts + 1

    async def wait(self, holder: Hashable, cpus: float) -> None:
        """Return once `holder` has a turn, in the order of arrival, or after its `give_back`."""
        if holder not in self._held:
            new = _Place(round(cpus * _PARTS_OF_A_CPU), asyncio.Event(), time.monotonic_ns())
            place = self._line.setdefault(holder, new)
            self._call_next()
            await place.called.wait()

    def take(self, holder: Hashable, cpus: float) -> None:
        """For a verifier that runs already, as after a resume or a restart."""
        self._held[holder] = round(cpus * _PARTS_OF_A_CPU)
        self._show()

    def give_back(self, holder: Hashable) -> None:
        """Also leaves the line. Safe to repeat."""
        held, place = self._held.pop(holder, None), self._line.pop(holder, None)
        if place:
            place.called.set()
        if held or place:
            self._call_next()

    def _show(self) -> None:
        self._shared.own[_HELD] = sum(self._held.values())
        self._shared.own[_WAITING_SINCE] = next((each.since for each in self._line.values()), 0)

    def _call_next(self) -> None:
        with locked(self._peers.worker, "turns"):
            self._show()
            for holder, place in list(self._line.items()):
                if not self._is_next(place.parts, place.since):
                    break
                self._held[holder] = self._line.pop(holder).parts
                self._show()
                place.called.set()
        if self._poll:
            self._poll.cancel()
        if self._line and self._peers.worker.count > 1:
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._call_next)
