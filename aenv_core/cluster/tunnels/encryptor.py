"""A server's side of the process that encrypts its tunnels."""

import asyncio
import json
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from aenv_core.cluster.credentials import Credentials
from aenv_core.host.tasks import to_completion

_SEND_SECONDS = 10


class Encryptor:
    def __init__(
        self,
        credentials: Credentials,
        *,
        server_side: bool,
        prepare_cgroup: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        """`prepare_cgroup` blocks, and returns the files through which the process joins it."""
        self._opening = json.dumps([credentials, server_side]).encode()
        self._prepare_cgroup = prepare_cgroup
        self._process: socket.socket | None = None
        self._turn = asyncio.Lock()

    async def start_early(self) -> None:
        """So that the first WebSocket need not wait for Python to start on a busy host."""
        async with self._turn:
            with suppress(OSError):  # `wrap` tries again, and reports it
                await to_completion(asyncio.to_thread(self._running))

    async def wrap(self, connection: socket.socket) -> socket.socket:
        """A plain socket whose bytes cross `connection` in mutual TLS. Raises OSError.

        The caller closes `connection`. If the handshake fails, the result reads as closed.
        """
        ours, theirs = socket.socketpair()
        try:
            async with self._turn:
                await to_completion(asyncio.to_thread(self._hand_over, connection, theirs))
        except BaseException:
            ours.close()
            raise
        finally:
            theirs.close()
        ours.setblocking(False)
        return ours

    def _hand_over(self, outer: socket.socket, inner: socket.socket) -> None:
        descriptors = [outer.fileno(), inner.fileno()]
        if self._process:
            with suppress(ConnectionError):  # it has died
                socket.send_fds(self._process, [b"t"], descriptors)
                return
            self.close()
        socket.send_fds(self._running(), [b"t"], descriptors)

    def _running(self) -> socket.socket:
        self._process = self._process or self._start()
        return self._process

    def _start(self) -> socket.socket:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            ours.send(self._opening)
            result = subprocess.run(
                [sys.executable, "-P", "-m", __package__, *self._prepare_cgroup()],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                cwd="/",
                start_new_session=True,
                check=False,
            )
            if result.returncode:
                cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise OSError(0, f"the process that encrypts WebSockets does not start: {cause}")
            ours.settimeout(_SEND_SECONDS)
            return ours.dup()

    def close(self) -> None:
        """Open tunnels go on."""
        if self._process:
            self._process.close()
            self._process = None
