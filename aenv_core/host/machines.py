"""The event loop's side of a VMM whose work blocks, and whose machines are detached processes."""

import asyncio
import errno
import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.favouring import FavouredGroups
from aenv_core.host.files import error_kind
from aenv_core.host.tasks import Tasks
from aenv_core.model.errors import AenvError, CapacityError, UnsupportedError
from aenv_core.model.machine import OLD_AGENT, Reading, Resources, Usage

T = TypeVar("T")


class BlockingMachine(Protocol):
    """`Machine`'s calls, which here block and raise OSError."""

    @property
    def pidfd(self) -> int:
        """Becomes readable when the machine ends."""

    @property
    def cgroup(self) -> Cgroup:
        """Lies right below the home's."""

    def why_it_ended(self) -> str: ...

    def favour(self, is_favoured: bool, /) -> None:
        """What the machine needs to get its CPUs, besides its cgroup's weight."""

    def read_layers(self, request: bytes, /) -> bytes: ...

    def usage(self) -> Usage: ...

    def measure(self) -> Reading: ...

    def has_lost_writes(self) -> bool: ...

    def flush(self) -> object: ...

    def freeze(self) -> None: ...

    def thaw(self) -> None: ...

    def save(self, disk: Path, memory: Path | None) -> Mapping[str, str]: ...

    def stop(self, *, keep_disk: bool) -> OSError | None:
        """Returns the error that kept the disk from being saved, if any."""

    def let_go(self) -> None:
        """Close this process's descriptors of the machine, which keeps running."""


BlockingT = TypeVar("BlockingT", bound=BlockingMachine)


def _failure(action: str, error: OSError) -> AenvError:
    return error_kind(error)(f"cannot {action} the sandbox: {error}")


class ThreadedMachine(ABC, Generic[BlockingT]):
    """A `Machine` that runs a `BlockingMachine`'s calls in threads. Subclasses add `connect`."""

    def __init__(self, blocking: BlockingT, live: set[Any]) -> None:
        """The machine is in `live` until it is stopped or let go."""
        self.blocking = blocking
        self._live = live
        self.favoured = FavouredGroups()
        """The fleet puts its own here."""
        live.add(self)
        self._ended = asyncio.Event()
        self._stopping: asyncio.Future[OSError | None] | None = None
        asyncio.get_running_loop().add_reader(blocking.pidfd, self._note_end)

    def _note_end(self) -> None:
        if not self._ended.is_set():
            asyncio.get_running_loop().remove_reader(self.blocking.pidfd)
            self._ended.set()

    def let_go(self) -> BlockingT:
        """Leave the machine running for a later VMM to recover. This object is then unusable."""
        self._live.discard(self)
        self.favoured.remove(self.blocking.cgroup)
        asyncio.get_running_loop().remove_reader(self.blocking.pidfd)
        return self.blocking

    @property
    def is_gone(self) -> bool:
        return self._ended.is_set() or self not in self._live

    @abstractmethod
    async def connect(self) -> socket.socket: ...

    async def console(self) -> str:
        return ""

    def interrupt(self) -> None:
        return

    async def wait(self) -> str:
        await self._ended.wait()
        return "it was stopped" if self._stopping else self.blocking.why_it_ended()

    async def usage(self) -> Usage:
        return await self._do("measure", self.blocking.usage)

    async def measure(self) -> Reading:
        return await self._do("measure", self.blocking.measure)

    async def resize(self, resources: Resources) -> None:
        raise UnsupportedError("this backend cannot resize a sandbox")

    def cpu_wait_seconds(self) -> float:
        return self.blocking.cgroup.cpu_wait_seconds()

    def favour(self, is_favoured: bool) -> None:
        if self.is_gone:
            return
        with suppress(OSError):  # the machine has just ended
            self.blocking.favour(is_favoured)
            (self.favoured.add if is_favoured else self.favoured.remove)(self.blocking.cgroup)

    async def read_layers(self, request: bytes) -> bytes:
        def read() -> bytes:
            try:
                return self.blocking.read_layers(request)
            except OSError as error:
                if error.errno == errno.EOVERFLOW:
                    raise CapacityError("the sandbox has changed too many files to list") from None
                if error.errno == errno.ENOSYS:
                    raise UnsupportedError(OLD_AGENT) from None
                raise

        return await self._do("read the disks of", read)

    async def has_lost_writes(self) -> bool:
        return not self.is_gone and await asyncio.to_thread(self.blocking.has_lost_writes)

    async def flush(self) -> None:
        await self._do("flush", self.blocking.flush)

    async def freeze(self) -> None:
        await self._do("freeze", self.blocking.freeze)

    async def thaw(self) -> None:
        await self._do("thaw", self.blocking.thaw)

    async def save(self, disk: Path, memory: Path | None) -> Mapping[str, str]:
        return await self._do("save", lambda: self.blocking.save(disk, memory))

    async def _do(self, action: str, work: Callable[[], T], *, even_if_ended: bool = False) -> T:
        # Another machine may have an ended one's pid by now, and a stopped one's devices.
        if self.is_gone and not (even_if_ended and self in self._live):
            raise AenvError(f"cannot {action} the sandbox: it has ended")
        try:
            return await asyncio.to_thread(work)
        except OSError as error:
            raise _failure(action, error) from error

    async def stop(self, *, keep_disk: bool = False) -> None:
        if not self._stopping:
            if self not in self._live:
                return
            self._live.remove(self)
            self._note_end()
            self.favoured.remove(self.blocking.cgroup)
            stopping = asyncio.to_thread(self.blocking.stop, keep_disk=keep_disk)
            self._stopping = asyncio.ensure_future(stopping)
        error = await asyncio.shield(self._stopping)
        if error and keep_disk:
            raise _failure("keep the disk of", error) from error


class Fleet(Generic[BlockingT]):
    """Starts and tracks one VMM's machines."""

    def __init__(self, kind: type[ThreadedMachine[BlockingT]]) -> None:
        self.live: set[ThreadedMachine[BlockingT]] = set()
        self._kind = kind
        self._tasks = Tasks()
        self._favoured = FavouredGroups()

    def adopt(self, blocking: BlockingT) -> ThreadedMachine[BlockingT]:
        machine = self._kind(blocking, self.live)
        machine.favoured = self._favoured
        return machine

    async def start(self, work: Callable[[], BlockingT]) -> ThreadedMachine[BlockingT]:
        """If the caller leaves, what was started is stopped."""
        starting = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return self.adopt(await asyncio.shield(starting))
        except asyncio.CancelledError:
            await self._tasks.finish(self._discard(starting))
            raise
        except OSError as error:
            raise _failure("start", error) from error

    async def _discard(self, starting: asyncio.Future[BlockingT]) -> None:
        await asyncio.wait([starting])
        if not starting.exception():
            await self.adopt(starting.result()).stop()

    async def aclose(self) -> None:
        """The machines keep running."""
        await self._tasks.aclose()
        running = [machine.let_go() for machine in list(self.live)]

        def let_go() -> None:
            for blocking in running:
                blocking.let_go()

        await asyncio.to_thread(let_go)
