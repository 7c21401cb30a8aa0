"""Takes, lists and deletes snapshots. They are used as templates."""

from contextlib import suppress
from functools import partial

from pydantic import Field, StrictBool
from typing_extensions import TypedDict

from aenv_core.model.errors import NotFoundError
from aenv_core.model.template import DEFAULT_TAG, Build, SnapshotFilter, SnapshotTerms
from aenv_e2b_api.rest.listing import LabelQuery
from aenv_e2b_api.rest.paging import Paging
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.rest.sandboxes import RetentionSeconds
from aenv_e2b_api.rest.views import Time, time_or_null
from aenv_e2b_api.schema import Message


class NewSnapshot(Message):
    name: str | None = None
    memory: StrictBool = True
    metadata: dict[str, str] = Field(default_factory=dict)
    """The snapshot has these labels on top of its sandbox's."""
    retention_seconds: RetentionSeconds | None = None
    """The snapshot is deleted this long after it is taken. By default it stays."""


class LabelledSnapshots(Message):
    metadata: dict[str, str] = Field(min_length=1)
    """A snapshot must have all of these."""


class Deleted(TypedDict):
    deleted: int


class SnapshotQuery(LabelQuery, Paging):
    sandbox_id: str = Field("", alias="sandboxID")
    name: str = ""


class SnapshotInfo(TypedDict):
    snapshotID: str
    names: list[str]
    sandboxID: str | None
    cpuCount: int
    memoryMB: int
    diskSizeMB: int
    createdAt: Time
    updatedAt: Time
    expiresAt: Time | None
    metadata: dict[str, str]


class SnapshotDetail(SnapshotInfo):
    hasMemory: bool


@route("POST /sandboxes/{sandboxID}/snapshots", 201)
async def create_snapshot(call: ApiCall, sandbox_id: str, body: NewSnapshot) -> SnapshotInfo:
    """Save a sandbox's disk and memory as a template. The sandbox stays as it is."""
    terms = None  # left out if unused, since a node of an earlier release lacks it
    if body.metadata or body.retention_seconds:
        terms = SnapshotTerms(body.metadata, body.retention_seconds)
    take = partial(call.sandboxes.snapshot, call.owner, sandbox_id, body.name, memory=body.memory)
    build = await call.build_once("snapshot", lambda key: take(key=key, terms=terms))
    with suppress(NotFoundError):  # another snapshot may have replaced this one already
        build = await call.templates.get_build(call.owner, build.id)  # with its labels
    return _view(build)


@route("GET /snapshots")
async def list_snapshots(call: ApiCall, query: SnapshotQuery) -> list[SnapshotInfo]:
    """List snapshots."""
    name, _, tag = query.name.partition(":")
    wanted = SnapshotFilter(name, tag, query.sandbox_id, query.labels())
    found = await call.templates.snapshots(call.owner, wanted, query.to_read())
    page = query.first_page(call, found, lambda build: (build.created_at, build.id))
    return list(map(_view, page))


@route("DELETE /snapshots")
async def delete_snapshots(call: ApiCall, body: LabelledSnapshots) -> Deleted:
    """Delete the snapshots that have these labels."""
    return {"deleted": await call.templates.delete_snapshots(call.owner, body.metadata)}


@route("GET /snapshots/{snapshotID}")
async def get_snapshot(call: ApiCall, reference: str) -> SnapshotDetail:
    """Describe a snapshot."""
    name, _, tag = reference.partition(":")
    for build in (await call.templates.overview(call.owner, name)).builds:
        if build.sandbox_id and (tag or DEFAULT_TAG) in build.tags:
            has_memory = await call.templates.has_memory(call.owner, build.id)
            return {**_view(build), "hasMemory": has_memory}
    raise NotFoundError(f"snapshot {reference!r} was not found")


def _view(build: Build) -> SnapshotInfo:
    references = [f"{build.template.name}:{tag}" for tag in build.tags]
    return {
        "snapshotID": references[0],
        "names": references if build.template.name != build.template.id else [],
        "sandboxID": build.sandbox_id,
        "cpuCount": build.resources.cores,
        "memoryMB": build.resources.memory_mb,
        "diskSizeMB": build.resources.disk_mb,
        "createdAt": build.created_at.isoformat(),
        "updatedAt": build.created_at.isoformat(),
        "expiresAt": time_or_null(build.expires_at),
        "metadata": dict(build.labels),
    }
