"""Lists, describes, tags and deletes templates."""

from datetime import datetime
from typing import ClassVar

from pydantic import Field
from typing_extensions import TypedDict

from aenv_core.model.errors import InvalidRequestError, NotFoundError
from aenv_core.model.template import Build
from aenv_e2b_api.rest.paging import Paging
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.rest.template_views import (
    Status,
    TemplateBuild,
    TemplateInfo,
    build_view,
    template_view,
)
from aenv_e2b_api.rest.views import Time
from aenv_e2b_api.schema import CommaList, Message, QueryCount, Unsupported


class TemplateQuery(Paging):
    unsupported: ClassVar[Unsupported] = {"teamID": [""]}


class UnlimitedTemplateQuery(TemplateQuery):
    limit: QueryCount | None = None


class BuildQuery(Paging):
    statuses: CommaList[Status] = Field(default_factory=list)
    tags: CommaList[str] = Field(default_factory=list)


class NewTags(Message):
    target: str = Field(min_length=1)
    tags: list[str] = Field(min_length=1)


class OldTags(Message):
    name: str = Field(min_length=1)
    tags: list[str] = Field(min_length=1)


class TemplateWithBuilds(TemplateInfo):
    builds: list[TemplateBuild]


class Alias(TypedDict):
    templateID: str
    public: bool


class TagInfo(TypedDict):
    tag: str
    buildID: str
    createdAt: Time


class AssignedTags(TypedDict):
    buildID: str
    tags: list[str]


@route("GET /v2/templates")
async def list_templates(call: ApiCall, query: TemplateQuery) -> list[TemplateInfo]:
    """List templates, without snapshots."""
    return await _list(call, query)


@route("GET /templates")
async def list_templates_v1(call: ApiCall, query: UnlimitedTemplateQuery) -> list[TemplateInfo]:
    """List all templates at once."""
    return await _list(call, query)


async def _list(call: ApiCall, query: Paging) -> list[TemplateInfo]:
    found = await call.templates.list(call.owner, query.to_read())
    page = query.first_page(call, found, lambda each: (each.template.created_at, each.template.id))
    return list(map(template_view, page))


@route("GET /v2/templates/{templateID}")
async def get_template(call: ApiCall, template: str) -> TemplateInfo:
    """Describe a template, by its id or name."""
    return template_view(await call.templates.overview(call.owner, template))


@route("GET /templates/{templateID}")
async def get_template_v1(call: ApiCall, template: str, query: Paging) -> TemplateWithBuilds:
    """Describe a template, with a page of its builds."""
    overview = await call.templates.overview(call.owner, template)
    builds = query.page(call, overview.builds, _time_and_id)
    return {**template_view(overview), "builds": list(map(build_view, builds))}


@route("GET /templates/{templateID}/builds")
async def list_builds(call: ApiCall, template: str, query: BuildQuery) -> list[TemplateBuild]:
    """List a template's builds."""

    def is_wanted(build: Build) -> bool:
        view = build_view(build)
        has_tag = not query.tags or not set(query.tags).isdisjoint(view["tags"])
        return has_tag and (not query.statuses or view["status"] in query.statuses)

    builds = filter(is_wanted, (await call.templates.overview(call.owner, template)).builds)
    return list(map(build_view, query.page(call, builds, _time_and_id)))


def _time_and_id(build: Build) -> tuple[datetime, str]:
    return build.created_at, build.id


@route("DELETE /templates/{templateID}")
async def delete_template(call: ApiCall, template: str) -> None:
    """Delete a template or a snapshot, or with `:tag` only that tag."""
    await call.templates.delete(call.owner, template)


@route("GET /templates/aliases/{alias}")
async def find_alias(call: ApiCall, reference: str) -> Alias:
    """Find a template that has a build which is ready or under way."""
    name, colon, tag = reference.partition(":")
    template = await call.templates.get(call.owner, name)
    tags = await call.templates.tags(call.owner, name)
    if not tags:  # a client that builds only what is missing must try again
        raise NotFoundError(f"template {name!r} has no build that is ready or under way")
    if colon and not any(tag in (known.name, known.build_id) for known in tags):
        raise NotFoundError(f"template {name!r} has no tag {tag!r}")
    return {"templateID": template.id, "public": False}


@route("GET /templates/{templateID}/tags")
async def list_tags(call: ApiCall, template: str) -> list[TagInfo]:
    """List a template's tags."""
    return [
        {"tag": tag.name, "buildID": tag.build_id, "createdAt": tag.created_at.isoformat()}
        for tag in await call.templates.tags(call.owner, template)
    ]


@route("POST /templates/tags", 201)
async def add_tags(call: ApiCall, body: NewTags) -> AssignedTags:
    """Point tags at the ready build that `target` names."""
    # A tag may come as `name:tag`, with the target's name.
    prefix = f"{body.target.partition(':')[0]}:"
    tags = [tag.removeprefix(prefix) for tag in body.tags]
    build = await call.templates.add_tags(call.owner, body.target, tags)
    return {"buildID": build.id, "tags": list(build.tags)}


@route("DELETE /templates/tags")
async def remove_tags(call: ApiCall, body: OldTags) -> None:
    """Remove tags from a template. Its builds stay."""
    if ":" in body.name:
        raise InvalidRequestError(f"{body.name[:80]!r} has a tag: give the template's name alone")
    await call.templates.remove_tags(call.owner, body.name, body.tags)
