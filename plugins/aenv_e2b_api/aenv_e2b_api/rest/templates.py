"""Registers, starts and follows template builds, and looks up and deletes templates."""

from typing import ClassVar

from pydantic import Field

from aenv_core.interfaces.platform import Templates
from aenv_core.model.errors import InvalidRequestError, NotFoundError, UnsupportedError
from aenv_core.model.template import Build, BuildState
from aenv_e2b_api.exchange import Exchange, whole_number
from aenv_e2b_api.rest.recipes import parse_recipe
from aenv_e2b_api.schema import Count, Message, NoOps

_LOG_PAGE = 1000
_STATUSES = {
    BuildState.WAITING: "waiting",
    BuildState.BUILDING: "building",
    BuildState.READY: "ready",
    BuildState.FAILED: "error",
}


class NewBuild(Message):
    name: str = ""
    alias: str = ""
    """What older SDKs call the name."""
    tags: list[str] = Field(default_factory=list)
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")

    unsupported: ClassVar[NoOps] = {
        "teamID": [""],
        "maxCpuCount": [],
        "maxMemoryMB": [],
        "minFreeDiskMb": [0],
    }


class TemplateRoutes:
    def __init__(self, templates: Templates, max_body: int) -> None:
        self._templates = templates
        self._max_body = max_body

    async def register_build(self, exchange: Exchange, owner: str) -> None:
        body = NewBuild.parse(await exchange.body(self._max_body))
        name, colon, tag = (body.name or body.alias).partition(":")
        if not name:
            raise InvalidRequestError("a template needs a name")
        tags = list(dict.fromkeys([tag, *body.tags] if colon else body.tags))
        build = await self._templates.register_build(
            owner, name, tags, body.cpu_count, body.memory_mb
        )
        await exchange.reply(
            202,
            {
                "templateID": build.template.id,
                "buildID": build.id,
                "public": False,
                "names": [build.template.name],
                "aliases": [build.template.name],
                "tags": list(build.tags),
            },
        )

    async def start_build(
        self, exchange: Exchange, owner: str, template: str, build_id: str
    ) -> None:
        recipe = parse_recipe(await exchange.body(self._max_body))
        await self._build(owner, template, build_id)
        await self._templates.start_build(owner, build_id, recipe)
        await exchange.reply_empty(202)

    async def build_status(
        self, exchange: Exchange, owner: str, template: str, build_id: str
    ) -> None:
        query = exchange.query("logsOffset", "limit", "level")
        if query.get("level", "info") not in ("debug", "info"):
            raise UnsupportedError("filtering logs by level is not supported")
        offset = whole_number("logsOffset", query.get("logsOffset", "0"), 0, 2**31)
        limit = whole_number("limit", query.get("limit", str(_LOG_PAGE)), 0, _LOG_PAGE)
        # The state first: a client that reads `ready` must find the last lines too.
        build = await self._build(owner, template, build_id)
        lines = await self._templates.logs(owner, build_id, offset, limit)
        status: dict[str, object] = {
            "templateID": build.template.id,
            "buildID": build.id,
            "status": _STATUSES[build.state],
            "logs": [line.message for line in lines],
            "logEntries": [
                {"timestamp": line.at.isoformat(), "level": line.level, "message": line.message}
                for line in lines
            ],
        }
        if build.failure:
            status["reason"] = {"message": build.failure.message, "step": str(build.failure.step)}
        await exchange.reply(200, status)

    async def alias(self, exchange: Exchange, owner: str, reference: str) -> None:
        name, colon, tag = reference.partition(":")
        template = await self._templates.get(owner, name)
        tags = await self._templates.tags(owner, name)
        if not tags:  # a client that builds only what is missing must try again
            raise NotFoundError(f"template {name!r} has no build that is ready or under way")
        if colon and not any(tag in (known.name, known.build_id) for known in tags):
            raise NotFoundError(f"template {name!r} has no tag {tag!r}")
        await exchange.reply(200, {"templateID": template.id, "public": False})

    async def tags(self, exchange: Exchange, owner: str, template: str) -> None:
        tags = [
            {"tag": tag.name, "buildID": tag.build_id, "createdAt": tag.created_at.isoformat()}
            for tag in await self._templates.tags(owner, template)
        ]
        await exchange.reply(200, tags)

    async def delete(self, exchange: Exchange, owner: str, template: str) -> None:
        await self._templates.delete(owner, template)
        await exchange.reply_empty()

    async def _build(self, owner: str, template: str, build_id: str) -> Build:
        build = await self._templates.get_build(owner, build_id)
        if template not in (build.template.id, build.template.name):
            raise NotFoundError(f"build {build_id} was not found in template {template!r}")
        return build
