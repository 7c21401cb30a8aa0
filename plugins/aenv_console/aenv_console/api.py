"""The routes that the page reads. Each takes the API key, and none changes anything."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_console import shapes
from aenv_console.queries import PageQuery
from aenv_console.replies import refusal, reply
from aenv_console.shapes import Json
from aenv_core.host.record_export import export_page
from aenv_core.interfaces.platform import Platform
from aenv_core.model.activity import Entry, Sample
from aenv_core.model.errors import AenvError, PermissionDeniedError, SandboxNotFoundError
from aenv_core.model.group import member_id
from aenv_core.model.record import MAX_PAGE, Problem
from aenv_core.model.record_json import record_json
from aenv_core.model.sandbox import SandboxFilter, SandboxPage
from aenv_core.model.summary import total_of

_TASKS = 1000
_RECORDS = 50
_SANDBOXES = 20  # few, since each is measured for the reply
_TEMPLATES = 100
_BUILDS = 20
_LOG_LINES = 1000
_SAMPLES_IN_A_LIST = 60
_MEASURING_SECONDS = 3

Route = Callable[..., Awaitable[Json]]


class ConsoleApi:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._lists: dict[str, Route] = {
            "key": self._key,
            "summary": self._summary,
            "records": self._records,
            "export": self._export,
            "sandboxes": self._sandboxes,
            "nodes": self._nodes,
            "templates": self._templates,
        }
        self._items: dict[str, Route] = {
            "sandboxes": self._sandbox,
            "templates": self._template,
            "builds": self._build,
        }

    def find(self, path: str) -> ASGIApp | None:
        match path.split("/")[2:]:
            case ["api", kind] if kind in self._lists:
                return partial(self._serve, self._lists[kind])
            case ["api", kind, name] if kind in self._items and name.isprintable():
                return partial(self._serve, partial(self._items[kind], name))
        return None

    async def _serve(self, route: Route, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            owner = await self._platform.authenticate(request.headers.get("x-api-key", ""))
            response = reply(await route(owner, PageQuery.of(request)))
        except AenvError as error:
            response = refusal(error)
        await response(scope, receive, send)

    async def _key(self, owner: str, query: PageQuery) -> Json:
        about: Json = {"name": owner, "problems": list(Problem)}
        try:
            await self._platform.nodes.list(owner)
        except PermissionDeniedError:
            return about | {"sees_nodes": False}
        return about | {"sees_nodes": True}

    async def _summary(self, owner: str, query: PageQuery) -> Json:
        tasks = await self._platform.history.summarize(owner, query.for_records(), sys.maxsize)
        return {
            "total": total_of(tasks),
            "task_count": len(tasks),
            "tasks": tasks[:_TASKS],
            "fault_of": {problem: problem.fault for problem in Problem},
        }

    async def _records(self, owner: str, query: PageQuery) -> Json:
        records, token = await self._platform.history.records(
            owner, query.for_records(), _RECORDS, query.token
        )
        return {"records": [shapes.of_record(record) for record in records], "token": token}

    async def _export(self, owner: str, query: PageQuery) -> Json:
        """One page of a file, which the browser puts together."""
        records, token = await self._platform.history.records(
            owner, query.for_records(), MAX_PAGE, query.token
        )
        rows = map(record_json, records)
        text = await asyncio.to_thread(export_page, rows, query.format, is_first=not query.token)
        return {"text": text, "count": len(records), "token": token}

    async def _sandboxes(self, owner: str, query: PageQuery) -> Json:
        sandboxes, wanted = (
            self._platform.sandboxes,
            SandboxFilter(labels=query.labels, task=query.task),
        )
        total = await sandboxes.count_matches(owner, wanted)
        page = await sandboxes.search(owner, wanted, SandboxPage(_SANDBOXES, offset=query.offset))
        histories = await asyncio.gather(*(self._samples(owner, each.id) for each in page))
        rows = [
            shapes.of_sandbox(sandbox) | {"samples": samples[-_SAMPLES_IN_A_LIST:]}
            for sandbox, samples in zip(page, histories, strict=True)
        ]
        return {"sandboxes": rows, "total": total, "page_size": _SANDBOXES}

    async def _samples(self, owner: str, sandbox_id: str) -> Sequence[Sample]:
        """A sandbox that has just ended, or whose node is silent, must not hold up the page."""
        with suppress(AenvError, TimeoutError):
            async with asyncio.timeout(_MEASURING_SECONDS):
                return await self._platform.sandboxes.samples(owner, sandbox_id)
        return ()

    async def _sandbox(self, sandbox_id: str, owner: str, query: PageQuery) -> Json:
        sandboxes = self._platform.sandboxes
        record = await sandboxes.record(owner, sandbox_id)  # a sidecar's is its group's
        ids = [member_id(record.sandbox_id, at) for at in range(len(record.members) or 1)]
        if sandbox_id not in ids:
            raise SandboxNotFoundError(sandbox_id)
        shown: Json = {"record": shapes.of_record(record), "live": None}
        log: Sequence[Entry] = record.log
        with suppress(AenvError):  # the record alone is still worth showing
            if not record.ended_at:
                live = shapes.of_sandbox(await sandboxes.get(owner, record.sandbox_id))
                main, *others = await asyncio.gather(*(self._samples(owner, each) for each in ids))
                shown["live"] = live | {"samples": main, "sidecar_samples": others}
            log = (await sandboxes.log(owner, sandbox_id))[-_LOG_LINES:]
        return shown | {"log": [shapes.of_entry(entry, record) for entry in log]}

    async def _nodes(self, owner: str, query: PageQuery) -> Json:
        return {"nodes": [shapes.of_node(node) for node in await self._platform.nodes.list(owner)]}

    async def _templates(self, owner: str, query: PageQuery) -> Json:
        templates = self._platform.templates
        page = await templates.list(owner, SandboxPage(_TEMPLATES, offset=query.offset))
        rows = [shapes.of_template(overview, 1) for overview in page]
        return {"templates": rows, "total": await templates.count(owner), "page_size": _TEMPLATES}

    async def _template(self, template: str, owner: str, query: PageQuery) -> Json:
        return shapes.of_template(await self._platform.templates.overview(owner, template), _BUILDS)

    async def _build(self, build_id: str, owner: str, query: PageQuery) -> Json:
        # In this order, a build that reads as over has no more lines to come.
        build = await self._platform.templates.get_build(owner, build_id)
        lines = await self._platform.templates.logs(owner, build_id, query.offset, _LOG_LINES)
        return shapes.of_build(build) | {"lines": lines}
