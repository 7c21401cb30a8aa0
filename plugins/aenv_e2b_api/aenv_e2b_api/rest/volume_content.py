"""E2B's content API: the files of a volume. It takes the volume's token in place of an API key."""

import posixpath
import stat
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from aenv_core.model.errors import UnauthenticatedError
from aenv_core.model.volume import Attributes, Volume, VolumeEntry
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.rest.views import Time
from aenv_e2b_api.rest.volumes import save_writes
from aenv_e2b_api.schema import Message, Query, QueryCount, QueryInt

Number = Annotated[int, Field(strict=True, ge=0, lt=2**32)]
EntryType = Literal["file", "directory", "symlink", "unknown"]

_TYPES: dict[int, EntryType] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}


class PathQuery(Query):
    path: str


class ListingQuery(PathQuery):
    depth: QueryCount = 1


class NewEntryQuery(PathQuery):
    uid: QueryInt | None = None
    gid: QueryInt | None = None
    mode: QueryInt | None = None
    force: Literal["true", "false"] = "false"

    def attributes(self) -> Attributes:
        return Attributes(self.uid, self.gid, self.mode)


class EntryUpdate(Message):
    uid: Number | None = None
    gid: Number | None = None
    mode: Number | None = None


class VolumeEntryStat(TypedDict):
    name: str
    type: EntryType
    path: str
    size: int
    mode: int
    uid: int
    gid: int
    atime: Time
    mtime: Time
    ctime: Time
    target: NotRequired[str]


@route("GET /volumecontent/{volumeID}/path", needs_key=False)
async def get_volume_entry(call: ApiCall, volume_id: str, query: PathQuery) -> VolumeEntryStat:
    """Describe a file, a folder or a symlink."""
    volume = await _for_reading(call, volume_id)
    return _view(await call.volumes.stat(volume.owner, volume.id, query.path))


@route("PATCH /volumecontent/{volumeID}/path", needs_key=False)
async def update_volume_entry(
    call: ApiCall, volume_id: str, query: PathQuery, body: EntryUpdate
) -> VolumeEntryStat:
    """Change the owner or the mode of a file or a folder."""
    volume, given = await _authorized(call, volume_id), Attributes(body.uid, body.gid, body.mode)
    return _view(await call.volumes.set_attributes(volume.owner, volume.id, query.path, given))


@route("DELETE /volumecontent/{volumeID}/path", needs_key=False)
async def remove_volume_entry(call: ApiCall, volume_id: str, query: PathQuery) -> None:
    """Remove a file, or a folder with all that it holds."""
    volume = await _authorized(call, volume_id)
    await call.volumes.remove(volume.owner, volume.id, query.path)


@route("GET /volumecontent/{volumeID}/dir", needs_key=False)
async def list_volume_folder(
    call: ApiCall, volume_id: str, query: ListingQuery
) -> list[VolumeEntryStat]:
    """List a folder, to that depth."""
    volume = await _for_reading(call, volume_id)
    found = await call.volumes.list_dir(volume.owner, volume.id, query.path, query.depth)
    return list(map(_view, found))


@route("POST /volumecontent/{volumeID}/dir", 201, needs_key=False)
async def make_volume_folder(
    call: ApiCall, volume_id: str, query: NewEntryQuery
) -> VolumeEntryStat:
    """Make a folder. With `force`, also make its parents, and accept one that exists."""
    volume = await _authorized(call, volume_id)
    place = volume.owner, volume.id, query.path, query.attributes()
    return _view(await call.volumes.make_dir(*place, force=query.force == "true"))


@route("GET /volumecontent/{volumeID}/file", 200, needs_key=False)
async def read_volume_file(call: ApiCall, volume_id: str, query: PathQuery) -> None:
    """Give a file's content. After a failure on the way, the connection is dropped."""
    volume, exchange = await _for_reading(call, volume_id), call.exchange
    content = await call.volumes.read(volume.owner, volume.id, query.path)
    async with aclosing(content), exchange.while_connected():
        first = await anext(content, b"")  # a gateway learns only now if the file is missing
        await exchange.start(200, [(b"content-type", b"application/octet-stream")])
        await exchange.write(first)
        async for piece in content:
            await exchange.write(piece)
    await exchange.finish()


@route("PUT /volumecontent/{volumeID}/file", 201, needs_key=False)
async def write_volume_file(call: ApiCall, volume_id: str, query: NewEntryQuery) -> VolumeEntryStat:
    """Make a file. With `force`, also make its parents, and replace one that exists."""
    volume = await _authorized(call, volume_id)
    place = volume.owner, volume.id, query.path, query.attributes()
    content, force = call.exchange.chunks(), query.force == "true"
    return _view(await call.volumes.write(*place, content, force=force))


async def _authorized(call: ApiCall, volume_id: str) -> Volume:
    scheme, _, token = call.exchange.header(b"authorization").partition(" ")
    if scheme.lower() != "bearer" or not token:
        raise UnauthenticatedError("the Authorization header must be Bearer and the volume's token")
    return await call.volumes.authorize(volume_id, token)


async def _for_reading(call: ApiCall, volume_id: str) -> Volume:
    await save_writes(call, volume := await _authorized(call, volume_id))
    return volume


def _time(nanoseconds: int) -> Time:
    return datetime.fromtimestamp(nanoseconds / 1e9, UTC).isoformat()


def _view(entry: VolumeEntry) -> VolumeEntryStat:
    view: VolumeEntryStat = {
        "name": posixpath.basename(entry.path) or "/",
        "type": _TYPES.get(entry.mode & 0o170000, "unknown"),
        "path": entry.path,
        "size": entry.size,
        "mode": entry.mode & 0o7777,
        "uid": entry.uid,
        "gid": entry.gid,
        "atime": _time(entry.accessed_ns),
        "mtime": _time(entry.modified_ns),
        "ctime": _time(entry.changed_ns),
    }
    if entry.target:
        view["target"] = entry.target
    return view
