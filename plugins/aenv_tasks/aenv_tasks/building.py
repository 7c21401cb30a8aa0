"""Gets a task's templates built on the server, unless they are there already."""

import asyncio
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import httpx
from e2b import E2B, BuildInfo, SandboxException, Template, TemplateBuildStatus, TemplateClass

from aenv_core.interfaces.provider import ServerAccess
from aenv_tasks.errors import TaskError
from aenv_tasks.recipe import Recipe

_TAG = "default"
_POLL_SECONDS = 0.1
_REQUEST_SECONDS = 600

Log = Callable[[str], None]


@dataclass(frozen=True)
class Plan:
    """A template that another program has named and described."""

    name: str
    cpus: int | None
    memory_mb: int | None
    request: Mapping[str, object]
    """For E2B's route that starts a build."""


@dataclass(frozen=True)
class Built:
    name: str
    build_id: str
    reused: bool
    log_start: Sequence[str]
    warnings: Sequence[str]

    @property
    def reference(self) -> str:
        """Pins the build, so that a rebuild elsewhere cannot change a check under way."""
        return f"{self.name}:{self.build_id}"


@dataclass(frozen=True)
class Templates:
    client: E2B
    server: ServerAccess
    rebuild: bool

    async def from_dockerfile(self, recipe: Recipe, log: Log) -> Built:
        return await self._ensure(recipe.name, partial(self._start_dockerfile, recipe), log)

    async def from_sdk(self, template: TemplateClass, recipe: Recipe, log: Log) -> Built:
        name = recipe.name_for("for-harbor", await asyncio.to_thread(Template.to_json, template))
        start = partial(
            self.client.Template.build_in_background,
            template,
            name,
            cpu_count=recipe.cpus,
            memory_mb=recipe.memory_mb,
            skip_cache=self.rebuild,
        )
        return await self._ensure(name, start, log)

    async def from_plan(self, plan: Plan, log: Log) -> Built:
        return await self._ensure(plan.name, partial(self._start_plan, plan), log)

    async def _ensure(self, name: str, start: Callable[[], BuildInfo], log: Log) -> Built:
        if not self.rebuild and (built := await self._find(name)):
            return built
        build = await asyncio.to_thread(start)  # it packs files as it goes
        return await self._follow(name, build, log, reused=False)

    async def _find(self, name: str) -> Built | None:
        try:
            tags = await self.client.AsyncTemplate.get_tags(name)
        except SandboxException as error:
            if error.status_code == 404:
                return None
            raise
        for tag in tags:
            if tag.tag == _TAG:
                # A tag can point at a build that failed or still runs.
                build = _info(name, tag.build_id)
                report = await self.client.AsyncTemplate.get_build_status(build)
                if report.status == TemplateBuildStatus.READY:
                    return await self._follow(name, build, lambda _: None, reused=True)
        return None

    async def _follow(self, name: str, build: BuildInfo, log: Log, *, reused: bool) -> Built:
        lines: list[str] = []
        warnings: list[str] = []
        while True:
            report = await self.client.AsyncTemplate.get_build_status(build, logs_offset=len(lines))
            for entry in report.log_entries:
                log(entry.message)
                lines.append(entry.message)
                if entry.level == "warn":
                    warnings.append(entry.message)
            if report.log_entries:
                continue
            if report.status == TemplateBuildStatus.READY:
                return Built(name, build.build_id, reused, lines[:100], warnings)
            if report.status == TemplateBuildStatus.ERROR:
                raise TaskError(report.reason.message if report.reason else "failed")
            await asyncio.sleep(_POLL_SECONDS)

    def _start_dockerfile(self, recipe: Recipe) -> BuildInfo:
        """The SDK has no call for this."""
        name = recipe.name
        with httpx.Client(timeout=_REQUEST_SECONDS) as http:
            build_id = self._reserve(http, recipe)
            if context := recipe.context:
                place = self._call(http, "GET", f"/templates/{name}/files/{context.digest}")
                if not place["present"]:
                    with tempfile.TemporaryFile() as tar:
                        context.write_tar(tar)
                        tar.seek(0)
                        _checked(http.put(place["url"], content=tar))
            request = {**recipe.request, "force": self.rebuild}
            self._call(http, "POST", f"/aenv/v1/templates/{name}/builds/{build_id}", request)
        return _info(name, build_id)

    def _start_plan(self, plan: Plan) -> BuildInfo:
        with httpx.Client(timeout=_REQUEST_SECONDS) as http:
            build_id = self._reserve(http, plan)
            request = {**plan.request, "force": self.rebuild}
            self._call(http, "POST", f"/v2/templates/{plan.name}/builds/{build_id}", request)
        return _info(plan.name, build_id)

    def _reserve(self, http: httpx.Client, template: Recipe | Plan) -> str:
        wanted = {"name": template.name, "cpuCount": template.cpus, "memoryMB": template.memory_mb}
        return str(self._call(http, "POST", "/v3/templates", wanted)["buildID"])

    def _call(self, http: httpx.Client, method: str, path: str, body: object = None) -> Any:
        key = {"X-API-Key": self.server.key}
        return _checked(http.request(method, self.server.url + path, json=body, headers=key))


def _info(name: str, build_id: str) -> BuildInfo:
    return BuildInfo(template_id=name, build_id=build_id, name=name, alias=name)


def _checked(reply: httpx.Response) -> Any:
    is_json = "json" in reply.headers.get("content-type", "") and reply.content
    content = reply.json() if is_json else {}
    if not reply.is_success:
        raise TaskError(content.get("message") or f"the server answered {reply.status_code}")
    return content
