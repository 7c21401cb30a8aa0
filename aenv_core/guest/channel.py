"""The streams to one agent, multiplexed over its session."""

import errno
import functools
import itertools
import os

from aenv_core.guest.budget import OutputBudget
from aenv_core.guest.session import Connector, Session
from aenv_core.guest.streams import Explain, Shared, Stream, fresh
from aenv_core.guest.wire import DELIVERY, Delivery, Failure, Frame
from aenv_core.model.errors import AenvError, CapacityError, UnavailableError, UnknownUserError


class Channel:
    def __init__(self, connect: Connector, budget: OutputBudget) -> None:
        self.session = Session(connect, self._deliver)
        self.shared = Shared(budget, self.tell_delivery, self._drop)
        self._streams: dict[int, Stream] = {}
        self._ids = itertools.count(1)
        self._closed: AenvError | None = None

    def open(self, kind: Frame, request: bytes, explain: Explain) -> Stream:
        if self._closed:
            raise fresh(self._closed)
        number = next(self._ids)
        stream = self._streams[number] = Stream(
            functools.partial(self.session.send, number), explain, self.shared
        )
        stream.send(kind, request)
        return stream

    def tell_delivery(self, pid: int, delivery: Delivery, position: int) -> None:
        if not self._closed:
            self.session.send(0, Frame.DELIVERED, DELIVERY.pack(pid, delivery, position))

    def _drop(self, stream: Stream) -> None:
        self._streams = {
            number: each for number, each in self._streams.items() if each is not stream
        }
        stream.ending = stream.ending or UnavailableError("the command's stream was cut")
        stream.wake()

    def find(self, pid: int) -> Stream | None:
        return next((stream for stream in self._streams.values() if stream.pid == pid), None)

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def is_closed(self) -> bool:
        return self._closed is not None

    def close(self, error: AenvError, spare: Stream | None = None) -> None:
        """Fail every stream, and every later call, with this error."""
        self._closed = self._closed or error
        for number, stream in list(self._streams.items()):
            if stream is not spare:
                del self._streams[number]
                stream.ending = error
                stream.wake()

    def _deliver(self, number: int, kind: int, payload: bytes) -> None:
        if stream := self._streams.get(number):
            stream.handle(kind, payload)
            if stream.ending:
                del self._streams[number]


def explain_spawn(user: str, failure: int, number: int) -> AenvError:
    if failure == Failure.USER:
        return UnknownUserError(f"the sandbox has no user {user!r}")
    if number in (errno.EAGAIN, errno.ENOMEM, errno.ENOSPC, errno.EMFILE):
        return CapacityError("the sandbox is at its limit of processes, terminals or memory")
    return AenvError(f"the sandbox cannot start a process: {describe_errno(number)}")


def describe_errno(number: int) -> str:
    return os.strerror(number & 0xFFFF).lower()
