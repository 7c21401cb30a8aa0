"""The routes that the SDKs call. They show an error's body as it is, so that is plain text."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from aiohttp import web

from aenv_interpreter.contexts import DEFAULT_FOLDER, Context, Contexts
from aenv_interpreter.events import Event
from aenv_interpreter.kernel import Cell

# aenv's server writes this header for a caller that has the sandbox's token, and removes any other.
_SANDBOX_HEADER = "aenv-sandbox"
MAX_HEADER_BYTES = 8 << 20
_MAX_BODY_BYTES = 64 << 20
_MAX_VARIABLE_BYTES = 128 << 10
# Node's fetch, and many proxies, give up on a reply that stays silent.
_KEEP_ALIVE_SECONDS = 30


class _Api:
    def __init__(self, contexts: Contexts) -> None:
        self._contexts = contexts
        self._tasks: set[asyncio.Task[None]] = set()

    async def health(self, request: web.Request) -> web.Response:
        return web.json_response("OK")

    async def list_contexts(self, request: web.Request) -> web.Response:
        return web.json_response([_view(each) for each in self._contexts])

    async def create_context(self, request: web.Request) -> web.Response:
        body = await _read_object(request)
        language, cwd = _text(body, "language") or "python", _text(body, "cwd") or DEFAULT_FOLDER
        return web.json_response(_view(self._contexts.create(language, cwd)))

    async def restart_context(self, request: web.Request) -> web.Response:
        context = self._find(request.match_info["id"])
        await asyncio.shield(self._start(context.restart()))
        return web.json_response(None)

    async def remove_context(self, request: web.Request) -> web.Response:
        context = self._find(request.match_info["id"])
        await asyncio.shield(self._start(self._contexts.remove(context)))
        return web.json_response(None)

    async def execute(self, request: web.Request) -> web.StreamResponse:
        if _SANDBOX_HEADER not in request.headers:
            raise web.HTTPUnauthorized(text="the X-Access-Token header is missing or wrong")
        sandbox, body = json.loads(request.headers[_SANDBOX_HEADER]), await _read_object(request)
        if (code := _text(body, "code")) is None:
            raise ValueError("code is missing")
        cell = Cell(code, sandbox["id"], sandbox["variables"], _variables(body))
        context = self._chosen_context(body)
        reply = web.StreamResponse(headers={"content-type": "application/x-ndjson"})
        await reply.prepare(request)
        abandoned, order = asyncio.Event(), asyncio.Lock()

        async def emit(event: Event) -> None:
            # ASCII only: the JS SDK decodes each piece of the reply by itself.
            async with order:
                with suppress(ConnectionError):
                    if not abandoned.is_set():
                        await reply.write(json.dumps(event).encode() + b"\n")

        running = self._start(context.run(cell, emit, abandoned))
        try:
            while not (await asyncio.wait([running], timeout=_KEEP_ALIVE_SECONDS))[0]:
                await emit({"type": "keepalive"})
        finally:  # aiohttp cancels this handler when the client leaves
            abandoned.set()
        running.result()
        return reply

    def _chosen_context(self, body: dict[str, Any]) -> Context:
        context_id, language = _text(body, "context_id"), _text(body, "language")
        if context_id and language:
            raise ValueError("give either context_id or language")
        return (
            self._find(context_id) if context_id else self._contexts.default(language or "python")
        )

    def _find(self, context_id: str) -> Context:
        if context := self._contexts.get(context_id):
            return context
        raise web.HTTPNotFound(text=f"context {context_id[:100]!r} was not found")

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Work on a kernel runs to its end, even if the client leaves."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


def _view(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language.name, "cwd": context.cwd}


async def _read_object(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read() or b"{}")
    except ValueError as error:
        raise ValueError(f"the body is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the body is not a JSON object")
    return body


def _text(body: dict[str, Any], name: str) -> str | None:
    if (value := body.get(name)) is None:
        return None
    if not isinstance(value, str):
        raise ValueError(f"{name[:100]} is not a string")
    try:
        value.encode()
    except UnicodeError as error:
        raise ValueError(f"{name[:100]!r} is not valid Unicode: {error}") from None
    return value


def _variables(body: dict[str, Any]) -> dict[str, str]:
    if not isinstance(given := body.get("env_vars") or {}, dict):
        raise ValueError("env_vars is not an object")
    variables = {name: value for name in given if (value := _text(given, name)) is not None}
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"the variable {name[:100]!r} has no name, a '=' in it, or a NUL")
        if len(f"{name}={value}".encode()) >= _MAX_VARIABLE_BYTES:
            raise ValueError(f"the variable {name[:100]!r} is over 128 KiB")
    return variables


async def _refuse_bad_values(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValueError as error:
        raise web.HTTPBadRequest(text=str(error)) from None


def make_app(contexts: Contexts) -> web.Application:
    api = _Api(contexts)
    middlewares = [web.middleware(_refuse_bad_values)]
    app = web.Application(client_max_size=_MAX_BODY_BYTES, middlewares=middlewares)
    app.add_routes(
        [
            web.get("/health", api.health),
            web.post("/execute", api.execute),
            web.get("/contexts", api.list_contexts),
            web.post("/contexts", api.create_context),
            web.post("/contexts/{id}/restart", api.restart_context),
            web.delete("/contexts/{id}", api.remove_context),
        ]
    )
    return app
