"""A booted machine with all that it holds. Sandboxes, the pool and builds are made of these."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from aenv_core.guest.client import Guest
from aenv_core.interfaces.vmm import Machine
from aenv_core.model.errors import AenvError, PortClosedError
from aenv_core.model.machine import NetworkSlot
from aenv_core.model.snapshot import Snapshot

_DIAL_SECONDS = 10
_LAST_WORDS_SECONDS = 2


class Instance:
    def __init__(
        self,
        machine_id: str,
        machine: Machine,
        snapshot: Snapshot,
        slot: NetworkSlot,
        disk: Path,
        held: AsyncExitStack,
    ) -> None:
        self.id = machine_id
        self.machine = machine
        self.snapshot = snapshot
        self.slot = slot
        self.disk = disk
        self.guest = Guest(machine.connect, snapshot.start)
        self.lost: str | None = None
        """Why it ended by itself."""
        self.on_lost: Callable[[str], None] | None = None
        self._held = held
        self._is_connected = True
        self._supervisor = asyncio.create_task(self._supervise())

    async def _supervise(self) -> None:
        try:
            await self.guest.channel.session.run()
        except AenvError as error:
            self.lose(str(error))
        except OSError as error:
            cause = f"its agent cannot be reached: {error}"
            with suppress(OSError):  # a timeout is one
                async with asyncio.timeout(_LAST_WORDS_SECONDS):
                    cause = await self.machine.wait()
            self.lose(cause)

    def lose(self, cause: str) -> None:
        """Tell its holder, who then ends it, that it is of no more use."""
        if self._is_connected:
            self.lost = cause
            if self.on_lost:
                self.on_lost(cause)
            self.disconnect(AenvError(f"the sandbox ended: {cause}"))

    async def dial(self, port: int) -> socket.socket:
        closed = PortClosedError(f"port {port} is not open in the sandbox")
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                try:
                    return await self._connect(port)
                except ConnectionRefusedError:
                    return await self._connect(await self.guest.forward(port))
        except (OSError, PortClosedError):
            raise closed from None

    async def _connect(self, port: int) -> socket.socket:
        connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            address = (str(self.slot.address), port)
            await asyncio.get_running_loop().sock_connect(connection, address)
        except BaseException:
            connection.close()
            raise
        return connection

    def disconnect(self, error: AenvError | None = None) -> None:
        """Fail all calls to the guest, and leave it running."""
        self._is_connected = False
        self._supervisor.cancel()
        self.guest.channel.close(error or AenvError("the sandbox was stopped"))

    async def release(self) -> None:
        """Stop the machine, and give back its disk, files and address."""
        self.disconnect()
        # If this fails the machine may live on, so it keeps what it has until the next recovery.
        await self.machine.stop()
        await self._held.aclose()
