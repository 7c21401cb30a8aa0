"""One HTTP/1.1 connection to a server in a sandbox, which may answer anything."""

import asyncio
import re
import socket
from contextlib import suppress

import h11

from aenv_core.model.errors import PortClosedError

# A client is not read while its upload is held back, so only this limit notices that it left.
_STALL_SECONDS = 600
_READ_BYTES = 256 * 1024
_MAX_HEAD_BYTES = 64 * 1024
_MAX_INTERIM_REPLIES = 16
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")


class Upstream:
    """A failed read or a stalled write raises PortClosedError. A failed write raises OSError."""

    def __init__(self, connection: socket.socket, port: int) -> None:
        connection.setblocking(False)
        self._is_tcp = connection.family != socket.AF_UNIX
        self._is_reused = False
        if self._is_tcp:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._http = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD_BYTES)

    @property
    def unread(self) -> bytes:
        """What came after a reply that switched protocols."""
        return self._http.trailing_data[0]

    @property
    def is_direct(self) -> bool:
        """False if the agent passes the connection on to a port that is bound to loopback."""
        with suppress(OSError):
            return not self._is_tcp or self.socket.getpeername()[1] == self._port
        return False

    @property
    def awaits_request_body(self) -> bool:
        return self._http.our_state is h11.SEND_BODY

    def is_quiet(self) -> bool:
        """Whether the server has neither closed the connection nor sent something unasked."""
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def start_next_request(self) -> bool:
        """False if the last exchange did not end cleanly, or either side asked to close."""
        is_done = self._http.our_state is h11.DONE and self._http.their_state is h11.DONE
        if not is_done or self.unread or not self.is_quiet():
            return False
        self._http.start_next_cycle()
        self._is_reused = True
        return True

    def end_requests(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    async def write(self, event: h11.Event) -> None:
        if not (data := self._http.send(event)):
            return
        try:
            async with asyncio.timeout(_STALL_SECONDS) as deadline:
                await self._loop.sock_sendall(self.socket, data)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise self._failure(f"it stopped reading the request for {_STALL_SECONDS} s") from None

    async def read_head(self) -> h11.Response | h11.InformationalResponse:
        """The final reply, or a 101."""
        for _ in range(_MAX_INTERIM_REPLIES):
            head = await self._next_event()
            if not isinstance(head, h11.Response | h11.InformationalResponse):
                raise self._failure("it closed the connection")
            if head.status_code == 408 and self._is_reused:
                raise self._failure("it gave up on the idle connection")
            if head.status_code >= 600:
                raise self._failure(f"its status is {head.status_code}")
            if sum(len(name) + len(value) + 4 for name, value in head.headers) > _MAX_HEAD_BYTES:
                raise self._failure("its headers are too long")
            if any(_CONTROL_CHARACTER.search(value) for _, value in head.headers):
                raise self._failure("a header holds a control character")
            if head.status_code == 101 or head.status_code >= 200:
                return head
        raise self._failure("it sent only interim replies")

    async def read_body(self) -> bytes | None:
        """The next piece, as soon as it arrives. None at the end."""
        # One read can hold thousands of tiny chunks, which must not keep the loop to themselves.
        await asyncio.sleep(0)
        event = await self._next_event()
        return bytes(event.data) if isinstance(event, h11.Data) else None

    async def _next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                if self._is_reused and self._is_tcp:
                    # A server may hold a body back until its head is acknowledged, which Linux
                    # delays by 40 ms once a connection has gone back and forth.
                    self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                data = await self._loop.sock_recv(self.socket, _READ_BYTES)
                if not data and self._http.their_state is h11.SEND_RESPONSE:
                    raise self._failure("it closed the connection")
                self._http.receive_data(data)
        except h11.RemoteProtocolError:
            raise self._failure("its reply is malformed, too long or cut short") from None
        except OSError:
            raise self._failure("it broke the connection") from None
        return event

    def _failure(self, reason: str) -> PortClosedError:
        return PortClosedError(f"port {self._port} gave no valid HTTP reply: {reason}")
