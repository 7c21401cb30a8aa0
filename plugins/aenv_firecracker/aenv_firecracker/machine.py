"""A microVM as the event loop sees it."""

import asyncio
import socket

from aenv_core.host.machines import ThreadedMachine
from aenv_core.host.tasks import to_completion
from aenv_firecracker import trimming
from aenv_firecracker.vm import Vm


class VmMachine(ThreadedMachine[Vm]):
    async def connect(self) -> socket.socket:
        dialling = asyncio.ensure_future(asyncio.to_thread(self.blocking.control.dial_agent))
        try:
            connection = await asyncio.shield(dialling)
        except asyncio.CancelledError:
            dialling.add_done_callback(_hang_up)
            raise
        connection.setblocking(False)
        return connection

    async def used_disk_bytes(self) -> int:
        return await self._do("measure", lambda: trimming.used_disk_bytes(self.blocking))

    async def trim(self) -> None:
        await to_completion(self._do("trim", lambda: trimming.trim(self.blocking)))

    def interrupt(self) -> None:
        self.blocking.jail.kill()

    async def console(self) -> str:
        return self.blocking.journal().console


def _hang_up(dialled: asyncio.Future[socket.socket]) -> None:
    if not dialled.cancelled() and not dialled.exception():
        dialled.result().close()
