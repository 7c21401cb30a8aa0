"""One child of the agent: its input, its output for any number of readers, and its end."""

import asyncio
import os
from collections import deque
from collections.abc import Callable
from typing import Literal

from aenv_core.guest.wire import (
    MAX_CHUNK,
    PAIR,
    U32,
    WINDOW,
    WITH_TERMINAL,
    Frame,
    ProtocolError,
)
from aenv_core.model.errors import AenvError, CapacityError, InvalidRequestError
from aenv_core.model.guest import Exit, Output

MAX_READER_LAG = 32 << 20
# Smaller pieces of output are joined, or their overhead would dwarf them.
_SMALL = 1024
# Past this many unread pieces, joining goes before the order between stdout and stderr.
_MANY = 1024

Source = Literal["stdout", "stderr", "terminal"]
Explain = Callable[[int, int], AenvError]
"""Makes an error of a `Failure` and an errno."""


class InputClosedError(InvalidRequestError):
    def __init__(self) -> None:
        super().__init__("the process's stdin is not open")


class Stream:
    def __init__(self, send: Callable[[Frame, bytes], None], explain: Explain) -> None:
        self.send = send
        self.pid = 0
        self.is_terminal = False
        self.ending: Exit | AenvError | None = None
        self.on_exit: Callable[[Exit], None] | None = None
        self._explain = explain
        self._changed = asyncio.Event()
        self._readers: list[Reader] = []
        self._muted = False
        self._received = self._credited = 0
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
            self.pid, flags = PAIR.unpack(payload)
            self.is_terminal = bool(flags & WITH_TERMINAL)
        elif kind == Frame.FAILED:
            self.ending = self._explain(*PAIR.unpack(payload))
        elif kind == Frame.EXIT:
            self.ending = _exit_of(*PAIR.unpack(payload))
            if self.on_exit:
                self.on_exit(self.ending)
        else:
            raise ProtocolError(f"an unexpected frame of type {kind}")
        self.wake()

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
        self._received += len(data)
        if self._received - self._credited > WINDOW or not data:
            raise ProtocolError("output beyond its window")
        for reader in self._readers:
            reader.add(source, data)
        if not self._readers:
            self.consumed(self._received)

    def consumed(self, position: int) -> None:
        count = position - self._credited
        if count >= WINDOW // 4 and not self.ending:
            self._credited = position
            self.send(Frame.CREDIT, U32.pack(count))

    def open_reader(self) -> "Reader":
        reader = Reader(self, self._received)
        self._readers.append(reader)
        self._update_muting()
        self.consumed(self._received)
        return reader

    def close_reader(self, reader: "Reader") -> None:
        if reader in self._readers:
            self._readers.remove(reader)
            self._update_muting()

    def _update_muting(self) -> None:
        """With no reader the agent drops the output, at the sandbox's own cost."""
        if self._muted != (not self._readers) and not self.ending:
            self._muted = not self._readers
            self.send(Frame.MUTE, U32.pack(self._muted))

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


class Reader:
    def __init__(self, stream: Stream, position: int) -> None:
        self._stream = stream
        self._position = position
        self._unread: deque[tuple[Source, bytes]] = deque()
        self._lag = 0

    @property
    def pid(self) -> int:
        return self._stream.pid

    def tell_exit(self, callback: Callable[[Exit], None]) -> None:
        """Also after this reader is closed. A process has one such callback."""
        if isinstance(self._stream.ending, Exit):
            callback(self._stream.ending)
        else:
            self._stream.on_exit = callback

    def add(self, source: Source, data: bytes) -> None:
        self._lag += len(data)
        if self._lag > MAX_READER_LAG:
            self._unread.clear()
            return
        unread = self._unread
        at = -2 if len(unread) > _MANY and unread[-1][0] != source else -1
        if unread and unread[at][0] == source and len(unread[at][1]) < _SMALL:
            unread[at] = (source, unread[at][1] + data)
        else:
            unread.append((source, data))

    async def read(self) -> Output | Exit:
        stream = self._stream
        while not self._unread:
            if self._lag > MAX_READER_LAG:
                raise CapacityError(
                    f"this reader fell {MAX_READER_LAG >> 20} MiB behind another of the process"
                )
            if isinstance(stream.ending, Exit):
                return stream.ending
            stream.raise_failure()
            await stream.change()
        source, first = self._unread.popleft()
        pieces, size = [first], len(first)
        while self._unread and self._unread[0][0] == source and size < MAX_CHUNK // 2:
            pieces.append(self._unread.popleft()[1])
            size += len(pieces[-1])
        self._lag -= size
        self._position += size
        stream.consumed(self._position)
        return Output(source, b"".join(pieces))

    def close(self) -> None:
        self._stream.close_reader(self)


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
