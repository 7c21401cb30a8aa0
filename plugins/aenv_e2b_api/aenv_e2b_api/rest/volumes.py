"""Volumes: E2B's routes, with aenv's fields for a size, an image and read-only use."""

from pydantic import Field, StrictBool
from typing_extensions import TypedDict

from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.volume import MountRequest, Volume, VolumeRequest
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.rest.views import Time
from aenv_e2b_api.schema import Count, Message


class NewVolume(Message):
    name: str
    size_mb: Count | None = Field(None, alias="sizeMB")
    image: str | None = Field(None, min_length=1)
    """The volume starts with this image's files."""
    image_path: str | None = None
    """The folder of the image to take. By default, its root."""
    read_only: StrictBool | None = None
    """By default, true for a volume from an image."""


class VolumeUpdate(Message):
    read_only: StrictBool


class SandboxVolume(Message):
    name: str
    path: str
    read_only: StrictBool | None = None
    """By default, as the volume is."""

    def mount(self) -> MountRequest:
        return MountRequest(self.name, self.path, self.read_only)


class VolumeInfo(TypedDict):
    volumeID: str
    name: str
    sizeMB: int
    readOnly: bool
    createdAt: Time
    changedAt: Time
    writerID: str | None
    lostWrites: str | None


class VolumeAndToken(VolumeInfo):
    token: str


@route("POST /volumes", 201)
async def create_volume(call: ApiCall, body: NewVolume) -> VolumeAndToken:
    """Create a volume, empty or with an image's files. The reply waits for the pull."""
    if body.image_path is not None and not body.image:
        raise InvalidRequestError("imagePath needs an image")
    read_only = bool(body.image) if body.read_only is None else body.read_only
    source = "/" if body.image_path is None else body.image_path
    request = VolumeRequest(body.name, body.size_mb, body.image, source, read_only)
    return await _with_token(call, await call.volumes.create(call.owner, request))


@route("GET /volumes")
async def list_volumes(call: ApiCall) -> list[VolumeInfo]:
    """List the volumes, by name."""
    return list(map(_view, await call.volumes.list(call.owner)))


@route("GET /volumes/{volumeID}")
async def get_volume(call: ApiCall, volume: str) -> VolumeAndToken:
    """Describe a volume, by its id or its name."""
    return await _with_token(call, await call.volumes.get(call.owner, volume))


@route("DELETE /volumes/{volumeID}")
async def delete_volume(call: ApiCall, volume: str) -> None:
    """Delete a volume that no sandbox has mounted writable."""
    await call.volumes.delete(call.owner, volume)


@route("PATCH /aenv/v1/volumes/{volumeID}")
async def update_volume(call: ApiCall, volume: str, body: VolumeUpdate) -> VolumeInfo:
    """Make a volume read-only, or writable again."""
    return _view(await call.volumes.set_read_only(call.owner, volume, body.read_only))


@route("POST /aenv/v1/volumes/{volumeID}/save")
async def save_volume(call: ApiCall, volume: str) -> VolumeInfo:
    """Save what the volume's writer has written so far."""
    await save_writes(call, found := await call.volumes.get(call.owner, volume))
    return _view(await call.volumes.get(call.owner, found.id))


@route("POST /aenv/v1/volumes/{volumeID}/accept-loss")
async def accept_volume_loss(call: ApiCall, volume: str) -> VolumeInfo:
    """Use a volume that has lost writes again, as it was last saved."""
    return _view(await call.volumes.accept_loss(call.owner, volume))


async def save_writes(call: ApiCall, volume: Volume) -> None:
    if volume.writer and not volume.is_saved:
        await call.sandboxes.save_volumes(volume.owner, volume.writer)


def _view(volume: Volume) -> VolumeInfo:
    return {
        "volumeID": volume.id,
        "name": volume.name,
        "sizeMB": volume.size_mb,
        "readOnly": volume.read_only,
        "createdAt": volume.created_at.isoformat(),
        "changedAt": volume.changed_at.isoformat(),
        "writerID": volume.writer,
        "lostWrites": volume.lost_writes,
    }


async def _with_token(call: ApiCall, volume: Volume) -> VolumeAndToken:
    return {**_view(volume), "token": await call.volumes.token(volume)}
