"""The ways into a guest: to its agent, and to its init (`native/control.c`). All calls block."""

import errno
import os
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from typing import NamedTuple, TypeVar

from aenv_core.host.changes import MAX_ANSWER_BYTES, READ_SECONDS
from aenv_core.host.descriptors import closing_on_failure
from aenv_firecracker.requests import VSOCK

T = TypeVar("T")

_AGENT_PORT, _CONTROL_PORT = 1, 2
_REQUEST, _REPLY = struct.Struct("<IIq32s"), struct.Struct("<II")
_MAX_NUMBERS = 1 << 16
_MAX_GREETING = 32
_FIRST_NUDGE_SECONDS, _LAST_NUDGE_SECONDS = 0.005, 1.0
_FIRST_PAUSE_SECONDS, _LAST_PAUSE_SECONDS = 0.0005, 0.2


class InitCall(IntEnum):
    WAKE = 0
    THAW = 1
    FREEZE = 2
    FLUSH = 3
    FREEZE_AND_FLUSH = 4
    STATUS = 5
    SEAL = 6
    HOLD_DISK = 7
    WAKE_FROZEN = 8
    CHANGE_MEMBER = 9
    READ_LAYERS = 10


class GuestStatus(NamedTuple):
    total_bytes: int
    available_bytes: int
    balloon_bytes: int
    lost_writes: int
    cached_bytes: int
    disk_bytes: int
    disk_total_bytes: int
    oom_kills: int
    peak_bytes: int


class Control:
    def __init__(
        self, connect: Callable[[str, float], socket.socket], timeout_seconds: float
    ) -> None:
        """`connect` takes the name of a socket in the jail, and a timeout."""
        self._connect = connect
        self.timeout_seconds = timeout_seconds
        self.last_delay_seconds = 0.0
        """How long the last request took, and so how old the time in it may have been."""
        # At most one. A list's `pop` gives it to just one of the threads that may want it.
        self._early_calls: list[socket.socket] = []

    def dial_agent(self) -> socket.socket:
        def attempt(deadline: float) -> socket.socket:
            call = self._take_early_call() or self._call(_AGENT_PORT, deadline)
            return _accepted(call, deadline)

        return self._until_answered(attempt)

    def drop_early_call(self) -> None:
        """Close the connection that `calls_agent` has opened, unless it has been taken."""
        if call := self._take_early_call():
            call.close()

    def _take_early_call(self) -> socket.socket | None:
        try:
            return self._early_calls.pop()
        except IndexError:
            return None

    def ask(
        self,
        operation: InitCall,
        *,
        mtu: int = 0,
        fields: bytes = b"",
        seconds: float | None = None,
        calls_agent: bool = False,
    ) -> list[int]:
        """Call init. Raises TimeoutError, ProcessLookupError, or the OSError that init met.

        With `calls_agent`, the guest accepts the next `dial_agent`'s connection while init works.
        """

        def attempt(deadline: float) -> tuple[int, bytes]:
            if calls_agent or operation is InitCall.FREEZE_AND_FLUSH:  # a save resets connections
                self.drop_early_call()
            with self._dial(_CONTROL_PORT, deadline) as connection:
                sent_at = time.monotonic()
                head = operation, len(fields) or mtu, time.time_ns(), os.urandom(32)
                connection.sendall(_REQUEST.pack(*head) + fields)
                if calls_agent:
                    self._early_calls.append(self._call(_AGENT_PORT, deadline))
                error, count = _REPLY.unpack(receive(connection, _REPLY.size, deadline))
                self.last_delay_seconds = time.monotonic() - sent_at
                return error, receive(connection, 8 * min(count, _MAX_NUMBERS), deadline)

        error, numbers = self._until_answered(attempt, seconds)
        _raise_for(error)
        return list(memoryview(numbers).cast("Q"))

    def read_layers(self, request: bytes) -> bytes:
        """See `LayeredMachine.read_layers`. Raises as `ask` does."""

        def attempt(deadline: float) -> bytearray:
            with self._dial(_CONTROL_PORT, deadline) as connection:
                connection.settimeout(READ_SECONDS)
                connection.sendall(_REQUEST.pack(InitCall.READ_LAYERS, 0, 0, b"") + request)
                answer, ends_at = bytearray(), time.monotonic() + READ_SECONDS
                while more := connection.recv(1 << 20):
                    answer += more
                    if len(answer) > MAX_ANSWER_BYTES or time.monotonic() > ends_at:
                        _raise_for(errno.EOVERFLOW)
                if len(answer) < _REPLY.size:
                    raise ConnectionResetError
                return answer

        answer = self._until_answered(attempt)
        _raise_for(_REPLY.unpack(answer[-_REPLY.size :])[0])
        return bytes(answer[: -_REPLY.size])

    def status(self, seconds: float | None = None) -> GuestStatus:
        count = len(GuestStatus._fields)
        return GuestStatus(*[*self.ask(InitCall.STATUS, seconds=seconds), *[0] * count][:count])

    def _until_answered(self, attempt: Callable[[float], T], seconds: float | None = None) -> T:
        """A guest refuses while it boots, and resets connections once after each snapshot."""
        began, seconds = time.monotonic(), seconds or self.timeout_seconds
        while (now := time.monotonic()) < began + seconds:
            try:
                return attempt(began + seconds)
            except TimeoutError:
                break
            except (ConnectionError, BlockingIOError):
                time.sleep(min(max((now - began) / 20, _FIRST_PAUSE_SECONDS), _LAST_PAUSE_SECONDS))
        raise TimeoutError(f"the guest did not answer within {seconds:g} seconds")

    def _dial(self, port: int, deadline: float) -> socket.socket:
        return _accepted(self._call(port, deadline), deadline)

    def _call(self, port: int, deadline: float) -> socket.socket:
        """Ask for a connection, without waiting for the guest to accept it."""
        connection = self._connect(VSOCK, _seconds_until(deadline))
        with closing_on_failure(connection):
            connection.sendall(b"CONNECT %d\n" % port)
        return connection


def _seconds_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.001)


def _accepted(call: socket.socket, deadline: float) -> socket.socket:
    with closing_on_failure(call):
        call.settimeout(_seconds_until(deadline))
        # The guest never speaks first, so this is all that there is to read.
        if not call.recv(_MAX_GREETING).startswith(b"OK "):
            raise ConnectionRefusedError
    return call


def _raise_for(error: int) -> None:
    if error := error & 0xFFFF:
        # Not OSError(error, ...), by which a guest could choose the exception's class.
        failure = OSError(f"the guest's kernel says: {os.strerror(error)}")
        failure.errno = error
        raise failure


def receive(connection: socket.socket, size: int, deadline: float) -> bytes:
    """Raises ConnectionError or TimeoutError. It may send NUL bytes meanwhile."""
    received, wait_seconds = b"", _FIRST_NUDGE_SECONDS
    while len(received) < size:
        if time.monotonic() > deadline:
            raise TimeoutError
        connection.settimeout(wait_seconds)
        try:
            if not (more := connection.recv(size - len(received))):
                raise ConnectionResetError
            received += more
        except TimeoutError:
            # A guest that has reset the connection says so only when it is sent a byte.
            with suppress(ConnectionError):  # the reply may have come just now
                connection.send(b"\0")
            wait_seconds = min(wait_seconds * 4, _LAST_NUDGE_SECONDS)
    return received
