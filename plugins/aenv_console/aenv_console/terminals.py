"""The terminals' routes, which run on the sandbox's node.

POST /console/terminals/SANDBOX            a size; starts a shell, and streams its events
POST /console/terminals/SANDBOX/PID/input  bytes
POST /console/terminals/SANDBOX/PID/size   a size
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from aenv_console.replies import HEADERS, invalid, refusal
from aenv_console.shell import Shell
from aenv_core.interfaces.frontend import SandboxCall
from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import AenvError, CapacityError, InvalidRequestError, NotFoundError
from aenv_core.model.guest import TerminalSize

_MAX_BODY_BYTES = 64 << 10

_Side = Annotated[int, Field(ge=1, le=2000)]
_Action = Callable[[str, Request, Send], Awaitable[None]]


class _Size(BaseModel):
    columns: _Side
    rows: _Side


def _size(body: bytes) -> TerminalSize:
    try:
        size = _Size.model_validate_json(body)
    except ValidationError as error:
        raise invalid(error) from None
    return TerminalSize(size.columns, size.rows)


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > _MAX_BODY_BYTES:
            raise InvalidRequestError(
                f"a terminal takes at most {_MAX_BODY_BYTES >> 10} KiB a call"
            )
    return bytes(body)


class Terminals:
    def __init__(self, platform: Platform, max_per_key: int) -> None:
        self._platform = platform
        self._max_per_key = max_per_key
        self._counts = Counter[str]()
        self._shells: dict[tuple[str, str], Shell] = {}

    def claim(self, scope: Scope) -> SandboxCall | None:
        path: str = scope["path"]
        sandbox_id, *rest = path.split("/")[3:]
        if scope["method"] != "POST" or not sandbox_id.isalnum():
            return None
        action: _Action
        match rest:
            case []:
                action = partial(self._open, sandbox_id)
            case [pid, "input" | "size" as what]:
                action = partial(self._tell, (sandbox_id, pid), what)
            case _:
                return None

        async def locate() -> str:
            await self._admit(sandbox_id, Request(scope))  # so a gateway passes on no stranger
            return sandbox_id

        return SandboxCall(partial(self._serve, sandbox_id, action), locate, refusal)

    async def _authenticate(self, request: Request) -> str:
        return await self._platform.authenticate(request.headers.get("x-api-key", ""))

    async def _admit(self, sandbox_id: str, request: Request) -> str:
        owner = await self._authenticate(request)
        await self._platform.sandboxes.get(owner, sandbox_id)
        return owner

    async def _serve(
        self, sandbox_id: str, action: _Action, scope: Scope, receive: Receive, send: Send
    ) -> None:
        request = Request(scope, receive)
        try:
            with suppress(ClientDisconnect):
                await action(await self._admit(sandbox_id, request), request, send)
        except AenvError as error:
            await refusal(error)(scope, receive, send)

    async def _open(self, sandbox_id: str, owner: str, request: Request, send: Send) -> None:
        size = _size(await _body(request))
        if self._counts[owner] >= self._max_per_key:
            raise CapacityError(f"a key may have {self._max_per_key} terminals open; close one")
        self._counts[owner] += 1
        try:
            # Looking at a sandbox should not resume it.
            sandbox = await self._platform.sandboxes.enter(sandbox_id, wake=False)
            shell = await Shell.start(sandbox.processes, size)
            name = sandbox_id, str(shell.pid)
            self._shells[name] = shell
            try:
                await shell.stream(request.receive, send, partial(self._authenticate, request))
            finally:
                if self._shells.get(name) is shell:  # a rollback can give the pid to another
                    del self._shells[name]
                await shell.hang_up()
        finally:
            self._counts[owner] -= 1

    async def _tell(
        self, name: tuple[str, str], what: str, owner: str, request: Request, send: Send
    ) -> None:
        body = await _body(request)
        if not (shell := self._shells.get(name)):
            raise NotFoundError("the terminal is not open")
        await (shell.write(body) if what == "input" else shell.resize(_size(body)))
        await Response(status_code=204, headers=HEADERS)(request.scope, request.receive, send)
