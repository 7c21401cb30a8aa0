"""What all kernels share: a process that keeps a context's state, and runs one cell at a time."""

import asyncio
import codecs
import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from aenv_interpreter import events
from aenv_interpreter.events import Emit, Event

# More than a pipe holds, so one read empties it.
_READ_BYTES = 1 << 20
_START_SECONDS = 120


class KernelDiedError(Exception):
    """The message says how the kernel's process ended."""


@dataclass(frozen=True)
class Cell:
    code: str
    sandbox_id: str = ""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The sandbox's variables. A kernel sets each once, so that code can change it."""
    overrides: Mapping[str, str] = field(default_factory=dict)
    """Variables that hold during this cell alone."""


class _OutputPipe:
    """Carries what a kernel's process and its children write to descriptor 1 or 2."""

    def __init__(self, stream: str, emit: Emit) -> None:
        self._stream, self._emit = stream, emit
        self.reader, self.writer = os.pipe()
        os.set_blocking(self.reader, False)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._order = asyncio.Lock()

    async def flush(self) -> bool:
        """Emit all that has been written so far. False once every writer has gone."""
        async with self._order:
            try:
                data = os.read(self.reader, _READ_BYTES)
            except BlockingIOError:
                return True
            if text := self._decoder.decode(data):
                await self._emit(events.output(self._stream, text))
            return bool(data)

    async def follow(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while await self.flush():
            readable.clear()
            loop.add_reader(self.reader, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self.reader)


class Kernel(ABC):
    """Call `start`, then `run` for each cell, and in any case `close`."""

    def __init__(self) -> None:
        self.has_begun = asyncio.Event()
        """Set while the kernel is in a cell's own code, where an interruption is safe."""
        self._process: asyncio.subprocess.Process | None = None
        self._pipes = [_OutputPipe(stream, self._emit) for stream in ("stdout", "stderr")]
        self._tasks: list[asyncio.Task[None]] = []
        self._reader: Emit = events.discard
        self._variables: Mapping[str, str] = {}

    @abstractmethod
    async def _launch(self, cwd: str, env: Mapping[str, str]) -> None:
        """Call `_spawn`."""

    @abstractmethod
    async def _wait_until_ready(self) -> None: ...

    @abstractmethod
    async def _run(self, cell: Cell) -> None:
        """`cell.variables` has only what is new to this kernel."""

    async def start(self, cwd: str, variables: Mapping[str, str]) -> None:
        complaints: list[str] = []

        async def keep(event: Event) -> None:
            complaints.append(event.get("text", ""))

        self._reader = keep
        try:
            await self._launch(cwd, {**os.environ, "PWD": cwd, **variables})
            async with asyncio.timeout(_START_SECONDS):
                await self._while_alive(self._wait_until_ready())
        except TimeoutError:
            raise KernelDiedError(f"did not start within {_START_SECONDS} s") from None
        except (OSError, KernelDiedError) as error:
            said = "".join(complaints)[-2000:]
            raise KernelDiedError(f"did not start: {error}\n{said}".strip()) from None
        finally:
            self._reader = events.discard

    async def run(self, cell: Cell, emit: Emit) -> None:
        new = dict(cell.variables.items() - self._variables.items())
        self._reader, self._variables = emit, cell.variables
        try:
            await self._while_alive(
                self._run(Cell(cell.code, cell.sandbox_id, new, cell.overrides))
            )
        finally:
            self.has_begun.clear()
            self._reader = events.discard

    async def interrupt(self) -> None:
        self._signal(signal.SIGINT)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    @property
    def ending(self) -> str | None:
        """How the process has ended, or None while it lives."""
        status = self._process.returncode if self._process else None
        if status is None:
            return None
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}"

    async def close(self) -> None:
        self.kill()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for pipe in self._pipes:
            os.close(pipe.reader)
        if self._process:
            await self._process.wait()

    async def _spawn(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], pass_fds: Sequence[int] = ()
    ) -> None:
        try:
            self._process = await asyncio.create_subprocess_exec(
                # A server that is started again could not reach the last one's kernels.
                *("/usr/bin/setpriv", "--pdeathsig", "KILL", *argv),
                cwd=cwd,
                env=env,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=self._pipes[0].writer,
                stderr=self._pipes[1].writer,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        finally:
            for pipe in self._pipes:
                os.close(pipe.writer)
        self._tasks += [asyncio.create_task(pipe.follow()) for pipe in self._pipes]

    async def _emit(self, event: Event) -> None:
        await self._reader(event)

    async def _flush_pipes(self) -> None:
        for pipe in self._pipes:
            await pipe.flush()

    async def _while_alive(self, work: Coroutine[Any, Any, None]) -> None:
        assert self._process
        working, dying = asyncio.create_task(work), asyncio.create_task(self._process.wait())
        try:
            await asyncio.wait([working, dying], return_when=asyncio.FIRST_COMPLETED)
            await self._flush_pipes()
            if not working.done():
                raise KernelDiedError(self.ending)
            working.result()
        finally:
            working.cancel()
            dying.cancel()
            await asyncio.wait([working, dying])

    def _signal(self, number: int) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
