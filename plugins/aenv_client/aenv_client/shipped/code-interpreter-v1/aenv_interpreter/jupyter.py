"""A kernel that speaks Jupyter's protocol."""

import asyncio
import json
import secrets
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.session import Session

from aenv_interpreter import events
from aenv_interpreter.kernel import Cell, Kernel
from aenv_interpreter.variables import Statements

_CHANNELS = ("shell", "iopub", "stdin", "control", "hb")
_ASK_SECONDS = 0.2
Message = dict[str, Any]


class JupyterKernel(Kernel):
    """In `argv`, `{}` stands for the connection file.

    With no `statements`, the kernel is `aenv_kernel`, which finds a cell's variables in the
    request's metadata.
    """

    def __init__(
        self,
        argv: Sequence[str],
        statements: Statements | None = None,
        *,
        needs_tcp: bool = False,
    ) -> None:
        super().__init__()
        self._argv, self._statements = argv, statements
        self._needs_tcp = needs_tcp
        self._folder = Path(tempfile.mkdtemp(prefix="kernel-", dir="/run"))
        self._session = Session(key=secrets.token_hex().encode())
        self._sockets: dict[str, zmq.asyncio.Socket] = {}
        self._request_id, self._is_idle = "", asyncio.Event()
        self._is_own = False
        """Whether the current request is the server's, so that its output is not the user's."""

    async def _launch(self, cwd: str, env: Mapping[str, str]) -> None:
        # Clones share a saved kernel's key, so Unix sockets that only root can reach come first.
        if self._needs_tcp:
            transport, place, separator, ports = "tcp", "127.0.0.1", ":", _free_ports()
        else:
            transport, place, separator = "ipc", f"{self._folder}/socket", "-"
            ports = {channel: number for number, channel in enumerate(_CHANNELS, 1)}
        connection = {f"{channel}_port": port for channel, port in ports.items()} | {
            "transport": transport,
            "ip": place,
            "key": self._session.key.decode(),
            "signature_scheme": self._session.signature_scheme,
        }
        file = self._folder / "connection.json"
        file.write_text(json.dumps(connection))
        await self._spawn([str(file) if each == "{}" else each for each in self._argv], cwd, env)
        for channel, kind in (("shell", zmq.DEALER), ("control", zmq.DEALER), ("iopub", zmq.SUB)):
            end = self._sockets[channel] = zmq.asyncio.Context.instance().socket(kind)
            # Past a high-water mark, a kernel would drop output.
            end.rcvhwm, end.linger, end.reconnect_ivl = 0, 0, 20
            end.connect(f"{transport}://{place}{separator}{ports[channel]}")
        self._sockets["iopub"].subscribe(b"")
        self._tasks.append(asyncio.create_task(self._follow_output()))

    async def _wait_until_ready(self) -> None:
        # What a kernel publishes before the subscription reaches it is lost, so this asks again.
        while not self._is_idle.is_set():
            await self._send("kernel_info_request", {})
            await self._sockets["shell"].recv_multipart()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ASK_SECONDS):
                    await self._is_idle.wait()
        self._tasks.append(asyncio.create_task(self._drop_replies()))

    async def _run(self, cell: Cell) -> None:
        if not self._statements:
            given = {key: getattr(cell, key) for key in ("sandbox_id", "variables", "overrides")}
            await self._execute(cell.code, metadata={"aenv": given})
            return
        before, after = self._statements.around(cell)
        if before:
            await self._execute(before, is_own=True)
        await self._execute(cell.code)
        if after:
            await self._execute(after, is_own=True)

    async def close(self) -> None:
        await super().close()
        for end in self._sockets.values():
            end.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    async def _execute(
        self, code: str, *, is_own: bool = False, metadata: Message | None = None
    ) -> None:
        if self._statements and self._statements.load:
            (file := self._folder / "cell").write_bytes(code.encode())
            code = self._statements.load.format(file)
        content = {
            "code": code,
            "silent": is_own,
            "store_history": not is_own,
            "user_expressions": {},
            "allow_stdin": False,
            "stop_on_error": False,
        }
        self._is_own = is_own
        await self._send("execute_request", content, metadata)
        await self._is_idle.wait()

    async def _send(self, kind: str, content: Message, metadata: Message | None = None) -> None:
        """`_is_idle` is set when the kernel has published all its output for this request."""
        request = self._session.msg(kind, content, metadata=metadata)
        self._request_id, self._is_idle = request["msg_id"], asyncio.Event()
        await self._sockets["shell"].send_multipart(self._session.serialize(request))

    async def _drop_replies(self) -> None:
        """A reply repeats what was published, and an interrupted request may have none."""
        while True:
            await self._sockets["shell"].recv_multipart()

    async def _follow_output(self) -> None:
        while True:
            frames = await self._sockets["iopub"].recv_multipart()
            try:
                message = self._session.deserialize(self._session.feed_identities(frames)[1])
                await self._take(message)
            except (ValueError, TypeError, KeyError) as error:
                await self._emit(events.output("stderr", f"Unreadable output: {error!r}\n"))
            await asyncio.sleep(0)  # a receive does not yield while messages are waiting

    async def _take(self, message: Message) -> None:
        kind, content = message["msg_type"], message["content"]
        is_current = message["parent_header"].get("msg_id") == self._request_id
        if kind == "status":
            if is_current and content["execution_state"] == "idle":
                self.has_begun.clear()
                self._is_idle.set()
        elif self._is_own:
            return
        elif kind == "stream":  # also that of a thread which an earlier cell has started
            await self._emit(events.output(content["name"], content["text"]))
        elif not is_current:
            return
        elif kind == "execute_input":
            self.has_begun.set()
        elif kind in ("execute_result", "display_data", "update_display_data"):
            await self._emit(events.result(content["data"], is_main=kind == "execute_result"))
        elif kind == "error":
            lines = "\n".join(content["traceback"])
            await self._emit(events.error(content["ename"], content["evalue"], lines))


def _free_ports() -> dict[str, int]:
    with ExitStack() as held:
        servers = (held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _CHANNELS)
        return dict(zip(_CHANNELS, (each.getsockname()[1] for each in servers), strict=True))
