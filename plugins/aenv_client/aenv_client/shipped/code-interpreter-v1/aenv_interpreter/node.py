"""The kernel for JavaScript and TypeScript. `node/kernel.cjs` is the other side."""

import asyncio
import json
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from aenv_interpreter import events
from aenv_interpreter.kernel import Cell, Kernel

NODE = "/opt/node/bin/node"
_PROGRAM = Path(__file__).parents[1] / "node/kernel.cjs"
_MAX_LINE_BYTES = 1 << 30


class NodeKernel(Kernel):
    def __init__(self, language: str) -> None:
        super().__init__()
        self._language = language
        self._ours, self._theirs = socket.socketpair()
        self._writer: asyncio.StreamWriter | None = None

    async def _launch(self, cwd: str, env: Mapping[str, str]) -> None:
        with self._theirs:
            channel = self._theirs.fileno()
            argv = [NODE, "--disable-warning=ExperimentalWarning", str(_PROGRAM)]
            argv += [str(channel), self._language]
            global_packages = {"NODE_PATH": "/usr/local/lib/node_modules"}
            await self._spawn(argv, cwd, {**global_packages, **env}, [channel])
        self._lines, self._writer = await asyncio.open_connection(
            sock=self._ours, limit=_MAX_LINE_BYTES
        )

    async def _wait_until_ready(self) -> None:
        await self._follow_cell()

    async def _run(self, cell: Cell) -> None:
        assert self._writer
        self._writer.write(json.dumps(vars(cell)).encode() + b"\n")
        await self._follow_cell()

    async def close(self) -> None:
        await super().close()
        (self._writer or self._ours).close()

    async def _follow_cell(self) -> None:
        with suppress(ConnectionError):
            while (line := await self._lines.readline()).endswith(b"\n"):
                message = json.loads(line)
                if message["type"] == "begun":
                    self.has_begun.set()
                    continue
                self.has_begun.clear()
                await self._flush_pipes()
                if "error" in message:
                    await self._emit(events.error(**message["error"]))
                elif "result" in message:
                    await self._emit(events.result(message["result"], is_main=True))
                return
        # The process is ending, and `_while_alive` will say how.
        await asyncio.Event().wait()
