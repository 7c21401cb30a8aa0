"""Takes and lists snapshots. They are used and deleted as templates."""

from functools import partial

from pydantic import Field, StrictBool
from typing_extensions import TypedDict

from aenv_core.model.errors import NotFoundError
from aenv_core.model.template import DEFAULT_TAG, Build
from aenv_e2b_api.rest.paging import Paging
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.rest.views import Time
from aenv_e2b_api.schema import Message


class NewSnapshot(Message):
    name: str | None = None
    memory: StrictBool = True


class SnapshotQuery(Paging):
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


class SnapshotDetail(SnapshotInfo):
    hasMemory: bool


@route("POST /sandboxes/{sandboxID}/snapshots", 201)
async def create_snapshot(call: ApiCall, sandbox_id: str, body: NewSnapshot) -> SnapshotInfo:
    """Save a sandbox's disk and memory as a template. The sandbox stays as it is."""
    take = partial(call.sandboxes.snapshot, call.owner, sandbox_id, body.name, memory=body.memory)
    return _view(await call.build_once("snapshot", lambda key: take(key=key)))


@route("GET /snapshots")
async def list_snapshots(call: ApiCall, query: SnapshotQuery) -> list[SnapshotInfo]:
    """List snapshots."""
    name, _, tag = query.name.partition(":")
    found = [
        build
        for build in await call.templates.snapshots(call.owner)
        if query.sandbox_id in ("", build.sandbox_id)
        and name in ("", build.template.name, build.template.id)
        and tag in ("", *build.tags)
    ]
    return list(map(_view, query.page(call, found, lambda build: (build.created_at, build.id))))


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
    }
