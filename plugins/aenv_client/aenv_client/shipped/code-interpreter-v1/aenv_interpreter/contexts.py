"""A context is a language, a folder, and a kernel that starts with the context's first cell."""

import asyncio
import os
import uuid
from collections.abc import Iterator

from aenv_interpreter import events, languages
from aenv_interpreter.events import Emit
from aenv_interpreter.kernel import Cell, Kernel, KernelDiedError
from aenv_interpreter.languages import Language

DEFAULT_FOLDER = "/home/user"
MAX_CONTEXTS = 1000

_INTERRUPT_SECONDS = 5


class Context:
    def __init__(self, language: Language, cwd: str) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self._kernel: Kernel | None = None
        self._count = 0
        self._turn = asyncio.Lock()
        self._is_removed = False
        self._stopped: Kernel | None = None
        """The last kernel that a restart or a removal has killed."""

    async def warm_up(self) -> None:
        """Start the kernel, and have it load what every cell needs."""
        self._kernel = self.language.make_kernel()
        await self._kernel.start(self.cwd, {})
        await self._kernel.run(Cell(""), events.discard)

    async def run(self, cell: Cell, emit: Emit, abandoned: asyncio.Event) -> None:
        """Cells run in the order of the calls. Once `abandoned` is set, this one is interrupted."""
        async with self._turn:
            if abandoned.is_set():
                return
            if self._is_removed:
                await emit(events.error("DeadKernelError", "The context was removed."))
                return
            try:
                kernel = await self._live_kernel(cell, emit)
                if not abandoned.is_set():
                    await self._run_on(kernel, cell, emit, abandoned)
            except KernelDiedError as error:
                how = "was stopped by a request" if self._stopped is self._kernel else error
                await self._close_kernel()
                text = f"The context's state is lost, because its kernel {how}"
                await emit(events.error("DeadKernelError", text))
            if self._kernel is self._stopped:  # the restart has left that to this call
                await self._close_kernel()

    async def restart(self) -> None:
        """Fails the cell that is running. Those that wait get the next kernel."""
        if not (kernel := self._kernel):
            return
        self._stopped = kernel
        kernel.kill()
        if not self._turn.locked():
            async with self._turn:
                await self._close_kernel()

    async def remove(self) -> None:
        self._is_removed = True
        await self.restart()

    async def _live_kernel(self, cell: Cell, emit: Emit) -> Kernel:
        if self._kernel is self._stopped:
            await self._close_kernel()
        elif self._kernel and (how := self._kernel.ending):
            await self._close_kernel()
            note = f"The context's earlier state is lost, because its kernel {how}\n"
            await emit(events.output("stderr", note))
        if not self._kernel:
            self._kernel = self.language.make_kernel()
            await self._kernel.start(self.cwd, cell.variables)
        return self._kernel

    async def _run_on(
        self, kernel: Kernel, cell: Cell, emit: Emit, abandoned: asyncio.Event
    ) -> None:
        async def interrupt_when_abandoned() -> None:
            await abandoned.wait()
            while True:  # the code may catch an interruption
                await kernel.has_begun.wait()
                await kernel.interrupt()
                await asyncio.sleep(_INTERRUPT_SECONDS)

        self._count += 1
        await emit({"type": "number_of_executions", "execution_count": self._count})
        interrupting = asyncio.create_task(interrupt_when_abandoned())
        try:
            await kernel.run(cell, emit)
        finally:
            interrupting.cancel()

    async def _close_kernel(self) -> None:
        kernel, self._kernel, self._count = self._kernel, None, 0
        if kernel:
            await kernel.close()


class Contexts:
    """All contexts, oldest first. Each language has a default one, for calls that name none."""

    def __init__(self) -> None:
        self._all: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        for name in ("python", "javascript"):  # as E2B lists them
            if name in languages.installed():
                self.default(name)

    def __iter__(self) -> Iterator[Context]:
        return iter(self._all.values())

    def get(self, context_id: str) -> Context | None:
        return self._all.get(context_id)

    def default(self, language: str) -> Context:
        name = languages.find(language).name
        if name not in self._defaults or self._defaults[name].id not in self._all:
            self._defaults[name] = self.create(name, DEFAULT_FOLDER)
        return self._defaults[name]

    def create(self, language: str, cwd: str) -> Context:
        """Raises ValueError with the reason for a refusal."""
        cwd = os.path.join(DEFAULT_FOLDER, cwd)
        if not os.path.isdir(cwd):
            raise ValueError(f"cwd {cwd[:200]!r} is not a folder")
        if len(self._all) >= MAX_CONTEXTS:
            raise ValueError(f"a sandbox has at most {MAX_CONTEXTS} contexts: remove one")
        context = Context(languages.find(language), cwd)
        self._all[context.id] = context
        return context

    async def remove(self, context: Context) -> None:
        del self._all[context.id]
        await context.remove()
