"""One child of the agent: its input, the flow of its output to readers, and its end."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, Protocol

from aenv_core.guest import wire
from aenv_core.guest.budget import OutputBudget
from aenv_core.guest.wire import (
    MAX_CHUNK,
    PAIR,
    SMALL_WINDOW,
    U32,
    U64,
    WINDOW,
    Delivery,
    Frame,
    ProtocolError,
)
from aenv_core.model.errors import AenvError, InvalidRequestError
from aenv_core.model.guest import Exit

_WINDOW_GROWTH = 4
# Where the ledger has the exact position, the agent's copy of it may lag by this much.
_TELL_SECONDS, _TELL_BYTES = 0.05, MAX_CHUNK

Source = Literal["stdout", "stderr", "terminal"]
Explain = Callable[[int, int], AenvError]
"""Makes an error of a `Failure` and an errno."""


class InputClosedError(InvalidRequestError):
    def __init__(self) -> None:
        super().__init__("the process's stdin is not open")


class Sink(Protocol):
    def add(self, source: Source, data: bytes) -> None: ...

    def add_notice(self, source: Source, data: bytes) -> None:
        """Words of ours, which are no part of the output's count."""

    def untie(self) -> None:
        """The agent no longer keeps what this has yet to deliver."""


@dataclass
class Shared:
    """By all streams of one agent."""

    budget: OutputBudget
    tell_delivery: Callable[[int, Delivery, int], None]
    """Takes a pid, and a position in its output."""
    drop: Callable[["Stream"], None]
    """Ends a stream that the agent has let go of."""
    being_read: set["Stream"] = field(default_factory=set)
    is_stopping: bool = False
    """The server is, so a reader that leaves was cut off."""
    on_taken_up: Callable[[int, int], None] | None = None
    """Gets the pid of a cut command that has a reader again, and how many bytes it has lost."""


class Stream:
    def __init__(
        self, send: Callable[[Frame, bytes], None], explain: Explain, shared: Shared
    ) -> None:
        self.send = send
        self.shared = shared
        self.pid = 0
        self.is_terminal = False
        self.ending: Exit | AenvError | None = None
        self.on_exit: Callable[[Exit], None] | None = None
        self._explain = explain
        self._changed = asyncio.Event()
        self.is_kept = False
        """The agent keeps its output until it hears of the delivery."""
        self.is_cut = False
        """The agent has output from an earlier stream, for the next reader."""
        self.was_killed = False
        self.received = 0
        # The agent of a sandbox that an earlier release started always uses the large one.
        self.window = self._allowed = WINDOW
        self._borrowed = 0
        self._was_starved = False
        self._delivered = self._told = 0
        self._telling: asyncio.TimerHandle | None = None
        self._readers: list[Sink] = []
        self._muted = False
        self._input_room = WINDOW
        self._input_open = True
        self._writing = asyncio.Lock()

    def handle(self, kind: int, payload: bytes) -> None:
        if kind == Frame.STDOUT:
            self._add_output("terminal" if self.is_terminal else "stdout", payload)
        elif kind == Frame.STDERR:
            self._add_output("stderr", payload)
        elif kind == Frame.INPUT_CLOSED:
            self._input_open = False
        elif kind == Frame.CREDIT and len(payload) == U32.size:
            self._input_room = min(WINDOW, self._input_room + U32.unpack(payload)[0])
        elif len(payload) != PAIR.size:
            raise ProtocolError(f"a malformed frame of type {kind}")
        elif kind == Frame.STARTED and not self.pid:
            self._start(*PAIR.unpack(payload))
        elif kind == Frame.TAKEN_UP:
            self._take_up(*U64.unpack(payload))
        elif kind == Frame.FAILED:
            self.ending = self._explain(*PAIR.unpack(payload))
        elif kind == Frame.EXIT:
            self.ending = _exit_of(*PAIR.unpack(payload))
            if self.on_exit:
                self.on_exit(self.ending)
        else:
            raise ProtocolError(f"an unexpected frame of type {kind}")
        self.wake()

    def _start(self, pid: int, flags: int) -> None:
        self.pid = pid
        self.is_terminal = bool(flags & wire.WITH_TERMINAL)
        self.is_cut = bool(flags & wire.WAS_CUT)
        if flags & wire.IS_PACED:
            self.window = self._allowed = SMALL_WINDOW
            self.is_kept = not flags & wire.IS_HELPER

    def _take_up(self, dropped: int) -> None:
        self.is_cut = False
        if dropped:
            notice = f"[aenv: {dropped} bytes of output were dropped while nobody read]"
            for reader in self._readers:
                if self.is_terminal:
                    reader.add_notice("terminal", f"\r\n{notice}\r\n".encode())
                else:
                    reader.add_notice("stderr", f"{notice}\n".encode())
        if self.shared.on_taken_up:
            self.shared.on_taken_up(self.pid, dropped)

    def wake(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def change(self) -> None:
        await self._changed.wait()

    def raise_failure(self) -> None:
        if isinstance(self.ending, AenvError):
            raise fresh(self.ending)

    async def started(self) -> None:
        while not self.pid and not self.ending:
            await self.change()
        self.raise_failure()

    def _add_output(self, source: Source, data: bytes) -> None:
        self.received += len(data)
        if self.received > self._allowed or not data:
            raise ProtocolError("output beyond its window")
        self._was_starved |= self.received == self._allowed
        for reader in self._readers:
            reader.add(source, data)
        if not self._readers:
            self.consumed(self.received)

    def consumed(self, position: int) -> None:
        """The window grows only while it is what a reader waits for."""
        if self.ending:
            return
        if self._was_starved and position == self.received and self._readers:
            self._was_starved = False
            growth = min(self.window * _WINDOW_GROWTH, WINDOW) - self.window
            if self.shared.budget.windows.take(growth):
                self.window += growth
                self._borrowed += growth
        count = position + self.window - self._allowed
        if count >= self.window // 4:
            self._allowed += count
            self.send(Frame.CREDIT, U32.pack(count))

    def delivered(self, position: int, *, may_lag: bool) -> None:
        """A client has the output up to here."""
        self._delivered = max(self._delivered, position)
        if not may_lag or self._delivered - self._told >= _TELL_BYTES:
            self.tell_delivery()
        elif self.is_kept and self._delivered > self._told and not self._telling:
            self._telling = asyncio.get_running_loop().call_later(_TELL_SECONDS, self.tell_delivery)

    def tell_delivery(self, delivery: Delivery = Delivery.SO_FAR) -> None:
        if self._telling:
            self._telling.cancel()
            self._telling = None
        is_news = self._delivered > self._told or delivery != Delivery.SO_FAR
        if self.is_kept and is_news and not self.is_cut:
            self._told = self._delivered
            self.shared.tell_delivery(self.pid, delivery, self._delivered)
        if delivery != Delivery.SO_FAR:
            self.is_kept = False

    def hand_back(self) -> None:
        """Before a pause. Readers will get all that has arrived, and the agent keeps the rest."""
        for reader in self._readers:
            reader.untie()
        self._delivered = self.received
        self.tell_delivery(Delivery.ALL if self.ending else Delivery.CUT)

    @property
    def has_several_readers(self) -> bool:
        return len(self._readers) > 1

    def add_reader(self, reader: Sink) -> None:
        self._readers.append(reader)
        self.shared.being_read.add(self)
        self._set_muted(False)
        self.consumed(self.received)

    def remove_reader(self, reader: Sink, *, is_tied: bool, was_cut: bool) -> None:
        if reader not in self._readers:
            return
        self._readers.remove(reader)
        if self._readers:
            return
        self.shared.being_read.discard(self)
        self.shared.budget.windows.give_back(self._borrowed)
        self.window -= self._borrowed
        self._borrowed = 0
        if self.shared.is_stopping:
            # For a tied reader, the next server learns the exact position.
            self.tell_delivery(Delivery.SO_FAR if is_tied else Delivery.CUT)
        elif was_cut and self.is_kept:
            self.tell_delivery(Delivery.CUT)
            self.shared.drop(self)
        elif self.ending:
            self.tell_delivery(Delivery.ALL)
        else:
            self.mute()

    def mute(self) -> None:
        """With no reader the agent drops the output, at the sandbox's own cost."""
        self._set_muted(True)

    def _set_muted(self, muted: bool) -> None:
        if self._muted != muted and not self.ending:
            self._muted = muted
            self.send(Frame.MUTE, U32.pack(muted))

    async def write(self, data: bytes) -> None:
        async with self._writing:
            for at in range(0, len(data) or 1, MAX_CHUNK):
                chunk = data[at : at + MAX_CHUNK]
                while self._input_open and not self.ending and self._input_room < len(chunk):
                    await self.change()
                self.raise_failure()
                if self.ending or not self._input_open:
                    raise InputClosedError
                self._input_room -= len(chunk)
                self.send(Frame.INPUT, chunk)

    def refuse_input(self) -> None:
        self._input_open = False

    async def close_input(self) -> None:
        async with self._writing:
            self._input_open = False
            self.send(Frame.INPUT_END, b"")


def fresh(error: AenvError) -> AenvError:
    """A copy to raise, so that a kept error gathers no tracebacks."""
    duplicate = type(error).__new__(type(error), *error.args)
    duplicate.__dict__.update(error.__dict__)
    return duplicate


def _exit_of(status: int, timed_out: int) -> Exit:
    status &= 0xFFFF
    if os.WIFSIGNALED(status):
        return Exit(None, os.WTERMSIG(status), bool(timed_out))
    return Exit(os.WEXITSTATUS(status))
