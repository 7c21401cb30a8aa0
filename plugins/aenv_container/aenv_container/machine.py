"""A container as the event loop sees it."""

import asyncio
import socket

from aenv_container.container import Container
from aenv_core.host.machines import ThreadedMachine
from aenv_core.model.machine import Resources


class ContainerMachine(ThreadedMachine[Container]):
    async def resize(self, resources: Resources) -> None:
        await self._do("resize", lambda: self.blocking.resize(resources))

    async def connect(self) -> socket.socket:
        if self.is_gone:
            raise ProcessLookupError("the sandbox has ended")
        connection = self.blocking.open_socket()
        try:
            while True:
                try:
                    connection.connect(Container.AGENT_ADDRESS)
                    return connection
                except BlockingIOError:  # guest processes have filled the backlog
                    await asyncio.sleep(0.01)
        except BaseException:
            connection.close()
            raise
