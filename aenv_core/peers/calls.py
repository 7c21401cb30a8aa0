"""Calls by name from one worker to another. A call to oneself is a plain call."""

import asyncio
import logging
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from itertools import repeat
from typing import Any, Protocol

from aenv_core.host._accepting import accept
from aenv_core.host.descriptors import closing_on_failure
from aenv_core.host.retries import retry
from aenv_core.host.tasks import Tasks
from aenv_core.model.errors import AenvError, UnavailableError
from aenv_core.model.worker import ALONE, Worker
from aenv_core.peers.lines import BUFFER_BYTES, Line, WorkerLostError
from aenv_core.peers.stages import Stage, Stages

Handler = Callable[..., Awaitable[Any]]

_LINE, _RAW = b"l", b"r"
_BEGIN = "begin"
_MAX_IDLE_LINES = 64
_DYING_SECONDS = 30

logger = logging.getLogger(__name__)


class Answer(Protocol):
    """The called worker's side of one call, which may go on for many messages."""

    async def run(self) -> None: ...

    async def take(self, *message: Any) -> None:
        """Gets each later message of the caller's."""

    def abandon(self, running: asyncio.Task[None]) -> None:
        """The line has closed."""


def socket_path(worker: Worker, number: int) -> str:
    return f"{worker.folder}/worker-{number}.socket"


def passable(error: Exception) -> Exception:
    """What to tell the caller of an error. One that was not expected is logged here."""
    if isinstance(error, AenvError | OSError):
        return error
    logger.exception("Another worker's call failed unexpectedly")
    return AenvError("internal error: the server's log has the details")


class _PlainAnswer:
    def __init__(self, line: Line, call: Callable[[], Awaitable[object]]) -> None:
        self._line = line
        self._call = call

    async def run(self) -> None:
        try:
            self._line.write(None, await self._call())
        except Exception as error:
            self._line.write(passable(error), None)

    async def take(self, *message: Any) -> None:
        pass

    def abandon(self, running: asyncio.Task[None]) -> None:
        running.cancel()


class Peers:
    """This worker's view of all workers. A call to an absent one waits for its replacement."""

    def __init__(self, worker: Worker = ALONE, wait_seconds: float = 60) -> None:
        self.worker = worker
        self.stages = Stages(worker)
        self.on_raw: Callable[[socket.socket], Awaitable[None]] | None = None
        """Gets the other end of each `connect_raw`."""
        self._wait_seconds = wait_seconds
        self._handlers: dict[str, Handler] = {}
        self._answers: dict[str, Callable[..., Answer]] = {}
        self._idle: defaultdict[int, list[Line]] = defaultdict(list)
        self._tasks = Tasks()

    def offer(self, name: str, handler: Handler) -> None:
        self._handlers[name] = handler

    def offer_exchange(self, name: str, answer: Callable[..., Answer]) -> None:
        """`answer` gets the line and the arguments of each `exchange` of that name."""
        self._answers[name] = answer

    async def call(self, number: int, name: str, /, *args: object, **kwargs: object) -> Any:
        """Raises what the handler raises, or UnavailableError. Cancelling reaches the handler."""
        if number == self.worker.number:
            return await self._handlers[name](*args, **kwargs)
        async with self.line_to(number) as line:
            return await self.call_on(line, name, *args, **kwargs)

    async def call_on(self, line: Line, name: str, /, *args: object, **kwargs: object) -> Any:
        self.begin(line, name, *args, **kwargs)
        error, result = await line.read()
        line.is_reusable = True
        if error:
            raise error
        return result

    def begin(self, line: Line, name: str, /, *args: object, **kwargs: object) -> None:
        line.write(_BEGIN, name, args, kwargs)

    async def on_main(self, name: str, /, *args: object) -> Any:
        return await self.call(0, name, *args)

    async def call_surely(self, number: int, name: str, /, *args: object, **kwargs: object) -> Any:
        """For a call that is safe to repeat: if the worker is lost, its replacement gets it."""

        def is_lost(error: Exception) -> bool:
            return isinstance(error, WorkerLostError)

        return await retry(lambda: self.call(number, name, *args, **kwargs), repeat(0.01), is_lost)

    async def ask_all(self, name: str, /, *args: object) -> list[Any]:
        """`call_surely` to every worker."""
        if self.worker.count == 1:
            return [await self._handlers[name](*args)]
        numbers = range(self.worker.count)
        return await asyncio.gather(*(self.call_surely(each, name, *args) for each in numbers))

    def present_others(self) -> list[int]:
        stages, own = enumerate(self.stages.all()), self.worker.number
        return [at for at, stage in stages if at != own and Stage.ABSENT < stage < Stage.CLOSING]

    async def ask_others(self, name: str, /, *args: object) -> dict[int, Any]:
        """The results of the other workers that are there now, by their numbers."""
        results = {}

        async def ask(number: int) -> None:
            with suppress(UnavailableError):
                results[number] = await self.call(number, name, *args)

        if others := self.present_others():
            await asyncio.gather(*map(ask, others))
        return results

    def tell_others(self, name: str, /, *args: object) -> None:
        if self.worker.count > 1:
            self._tasks.spawn(self.ask_others(name, *args))

    @asynccontextmanager
    async def line_to(self, number: int) -> AsyncIterator[Line]:
        """A line on which that worker is listening."""
        idle = self._idle[number]
        while idle and not idle[-1].is_open:
            idle.pop().close()
        if idle:
            line = idle.pop()
        else:
            connection = await self._connect(number, _LINE)
            line = Line(*await asyncio.open_unix_connection(sock=connection, limit=BUFFER_BYTES))
        line.is_reusable = False
        try:
            yield line
        except WorkerLostError:
            if number == 0:
                # This worker dies with the main one, but only once the kernel has closed all of
                # that one's files. Until then, no client may take the loss for its call's result.
                await asyncio.sleep(_DYING_SECONDS)
            raise
        finally:
            if line.is_reusable and len(idle) < _MAX_IDLE_LINES:
                idle.append(line)
            else:
                line.close()

    async def connect_raw(self, number: int) -> socket.socket:
        return await self._connect(number, _RAW)

    async def _connect(self, number: int, kind: bytes) -> socket.socket:
        """Waits for the worker's answer, so that a call which gives up is sure not to be run."""

        async def attempt() -> socket.socket:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            with closing_on_failure(connection):
                connection.connect(socket_path(self.worker, number))
                connection.send(kind)
                if not await asyncio.get_running_loop().sock_recv(connection, 1):
                    raise ConnectionResetError
            return connection

        try:
            async with asyncio.timeout(self._wait_seconds):
                return await retry(attempt, repeat(0.01), lambda error: isinstance(error, OSError))
        except TimeoutError:
            raise UnavailableError(f"worker {number} of the server does not answer") from None

    def start_answering(self, listener: socket.socket) -> None:
        self._tasks.spawn(self._keep_accepting(listener))

    async def _keep_accepting(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        while True:
            self._tasks.spawn(self._serve(await accept(listener)))

    async def _serve(self, connection: socket.socket) -> None:
        with connection, suppress(OSError):
            kind = await asyncio.get_running_loop().sock_recv(connection, 1)
            connection.send(kind)
            if kind == _RAW and self.on_raw:
                await self.on_raw(connection)
            elif kind == _LINE:
                own = socket.socket(fileno=connection.detach())
                streams = await asyncio.open_unix_connection(sock=own, limit=BUFFER_BYTES)
                with closing(Line(*streams)) as line:
                    await self._serve_line(line)

    async def _serve_line(self, line: Line) -> None:
        answer = running = None
        try:
            while True:
                kind, *rest = await line.read()
                if kind == _BEGIN:
                    answer = self._answer_to(line, *rest)
                    running = self._tasks.spawn(answer.run())
                elif answer:
                    await answer.take(kind, *rest)
        except WorkerLostError:
            if answer and running:
                answer.abandon(running)

    def _answer_to(
        self, line: Line, name: str, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Answer:
        if name in self._answers:
            return self._answers[name](line, *args, **kwargs)
        return _PlainAnswer(line, lambda: self._handlers[name](*args, **kwargs))

    async def stop_answering(self) -> None:
        await self._tasks.aclose()

    async def aclose(self) -> None:
        await self.stop_answering()
        for lines in self._idle.values():
            while lines:
                lines.pop().close()
