"""A container as the event loop sees it."""

import asyncio
import errno
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from aenv_container.container import Container
from aenv_core.model.errors import AenvError, DiskFullError
from aenv_core.model.machine import Usage

T = TypeVar("T")


def failure(action: str, error: OSError) -> AenvError:
    kind = DiskFullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else AenvError
    return kind(f"cannot {action} the sandbox: {error}")


class ContainerMachine:
    def __init__(self, container: Container, live: set["ContainerMachine"]) -> None:
        """It is in `live` until it is stopped or let go."""
        self._container = container
        self._live = live
        live.add(self)
        self._ended = asyncio.Event()
        self._stopping: asyncio.Future[OSError | None] | None = None
        asyncio.get_running_loop().add_reader(container.pidfd, self._note_end)

    def _note_end(self) -> None:
        if not self._ended.is_set():
            asyncio.get_running_loop().remove_reader(self._container.pidfd)
            self._ended.set()

    def let_go(self) -> Container:
        """It runs on for a later VMM to recover. This object can do no more with it."""
        self._live.discard(self)
        asyncio.get_running_loop().remove_reader(self._container.pidfd)
        return self._container

    @property
    def _is_gone(self) -> bool:
        return self._ended.is_set() or self not in self._live

    async def connect(self) -> socket.socket:
        if self._is_gone:
            raise ProcessLookupError("the sandbox has ended")
        connection = self._container.open_socket()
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

    async def wait(self) -> str:
        await self._ended.wait()
        if self._stopping:
            return "it was stopped"
        with suppress(OSError):
            if self._container.cgroup.usage().oom_kills:
                return "it ran out of memory"
        return "its PID 1 was killed from the host"

    async def usage(self) -> Usage:
        return await self._do("measure", self._container.usage)

    async def has_lost_writes(self) -> bool:
        return self._container.has_lost_writes()

    async def flush(self) -> None:
        await self._do("flush", self._container.flush)

    async def freeze(self) -> None:
        await self._do("freeze", self._container.freeze)

    async def thaw(self) -> None:
        await self._do("thaw", self._container.cgroup.thaw)

    async def save(self, disk: Path, memory: Path | None) -> Mapping[str, str]:
        return await self._do("save", lambda: self._container.save(disk, memory))

    async def _do(self, action: str, work: Callable[[], T]) -> T:
        if self._is_gone:  # its pid and its device may be another's by now
            raise AenvError(f"cannot {action} the sandbox: it has ended")
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            raise failure(action, error) from error

    async def stop(self, *, keep_disk: bool = False) -> None:
        if not self._stopping:
            if self not in self._live:
                return
            self._live.remove(self)
            self._note_end()
            stopping = asyncio.to_thread(self._container.stop, keep_disk=keep_disk)
            self._stopping = asyncio.ensure_future(stopping)
        error = await asyncio.shield(self._stopping)
        if error and keep_disk:
            raise DiskFullError(f"the host cannot store the disk: {error}") from error
