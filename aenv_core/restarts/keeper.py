"""The server's side of the keeper: the process that holds sockets through a restart."""

import asyncio
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.daemons import listening_at, socket_address, start_daemon
from aenv_core.host.tasks import to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.restarts import keeper_process
from aenv_core.restarts.keeper_process import END, HOLD, LEDGER, LISTENER, MAX_DESCRIPTORS, RELEASE

_SO_SNDBUFFORCE = 32
# Room for a burst of some ten thousand connections, should the keeper wait for a CPU.
_QUEUE_BYTES = 32 << 20
_HANDOVER_SECONDS = 10
_RETRY_SECONDS = 5

logger = logging.getLogger(__name__)


@dataclass
class KeptSockets:
    """What the last server left. `listener` is None if clients have been refused since."""

    ledger: int | None = None
    listener: socket.socket | None = None
    connections: list[socket.socket] = field(default_factory=list)
    away_since: float = 0
    """The monotonic time at which that server ended, or an earlier one if that is unknown."""

    def close_sockets(self) -> None:
        for each in filter(None, [self.listener, *self.connections]):
            each.close()


class SocketKeeper:
    """Takes the last server's sockets from the keeper, gives it new ones, and keeps it running."""

    def __init__(self, host: Host) -> None:
        self.number, name = host.worker.number, host.worker.named("keeper")
        """Each worker has a keeper of its own."""
        self._socket_path = host.home / f"{name}.socket"
        self._cgroup = Cgroup.of_home(host.instance).child(name)
        self._link: socket.socket | None = None
        self._connections: dict[int, int] = {}
        """Descriptors by inode, to give to a new keeper if this keeper fails."""

    def take_over(self) -> KeptSockets:
        """Get the last server's sockets. The keeper keeps its copies, should we fail. Blocks."""
        try:
            self._link, kept = self._connect()
        except OSError:
            return KeptSockets()
        return kept

    def stop(self) -> None:
        """End the keeper's process. Blocks."""
        self.close()
        self._cgroup.remove()
        self._socket_path.unlink(missing_ok=True)

    def close(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()

    def hold(self, inode: int, descriptor: int) -> None:
        self._connections[inode] = descriptor
        self._send(HOLD, inode, descriptor)

    def release(self, inode: int) -> None:
        """Have the keeper close its copy. Until then, the client sees the connection as open."""
        self._connections.pop(inode, None)
        self._send(RELEASE, inode)

    def _send(self, kind: bytes, number: float, *descriptors: int) -> None:
        if self._link:
            try:
                socket.send_fds(self._link, [kind + str(number).encode()], descriptors)
            except OSError:
                self._link.shutdown(socket.SHUT_RDWR)  # which has `keep_running` replace it

    async def give(self, ledger: int, listener: int, wait_seconds: float) -> None:
        """Give the keeper all sockets, starting it if need be. If that fails, serve without it."""
        if not self._link:
            try:
                self._link = await to_completion(asyncio.to_thread(self._start))
            except OSError as error:
                logger.warning("A restart will refuse clients: the keeper fails: %s", error)
        self._send(LEDGER, 0, ledger)
        for inode, descriptor in self._connections.items():
            self._send(HOLD, inode, descriptor)
        self._send(LISTENER, wait_seconds, listener)

    async def keep_running(self, ledger: int, listener: int, wait_seconds: float) -> NoReturn:
        while True:
            if self._link:
                with suppress(OSError):
                    await asyncio.get_running_loop().sock_recv(self._link, 1)
                logger.warning("The keeper of the server's sockets has failed; starting it again")
                self.close()
            else:
                await asyncio.sleep(_RETRY_SECONDS)
            await self.give(ledger, listener, wait_seconds)

    def _connect(self) -> tuple[socket.socket, KeptSockets]:
        link, kept = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET), KeptSockets()
        try:
            link.settimeout(_HANDOVER_SECONDS)
            with socket_address(self._socket_path) as address:
                link.connect(address)
            while _receive(link, kept):
                pass
            with suppress(PermissionError):  # in a user namespace
                link.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _QUEUE_BYTES)
            link.setblocking(False)
        except OSError:
            link.close()
            kept.close_sockets()
            self._cgroup.remove()  # a keeper that hangs would keep the port
            raise
        return link, kept

    def _start(self) -> socket.socket:
        self._cgroup.remove()
        self._cgroup.create(favoured=True)
        with listening_at(self._socket_path, socket.SOCK_SEQPACKET) as listener:
            arguments = ["-I", "-S", keeper_process.__file__, *self._cgroup.join_files]
            env = {name: text for name, text in os.environ.items() if name.startswith("LD_")}
            start_daemon(arguments, listener, env)
        return self._connect()[0]


def _receive(link: socket.socket, kept: KeptSockets) -> bool:
    """Add the keeper's next message to `kept`. Returns whether more messages follow."""
    message, descriptors, *_ = socket.recv_fds(link, 64, MAX_DESCRIPTORS)
    kind = message[:1]
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if kind == LEDGER:
        kept.ledger = descriptors[0]
    elif kind == LISTENER:
        kept.listener = socket.socket(fileno=descriptors[0])
    elif kind == HOLD:
        kept.connections += [socket.socket(fileno=descriptor) for descriptor in descriptors]
    elif kind == END:
        kept.away_since = float(message[1:] or 0)
    elif not kind:
        raise ConnectionResetError
    return kind != END
