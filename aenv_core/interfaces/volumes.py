"""Volumes, as frontends see them, and what a VMM adds to mount them. See `model.volume`."""

from collections.abc import AsyncGenerator, AsyncIterable, Sequence
from typing import Protocol, runtime_checkable

from aenv_core.model.volume import Attributes, Volume, VolumeDisk, VolumeEntry, VolumeRequest


class Volumes(Protocol):
    """`volume` is an id or a name. Another owner's volume raises NotFoundError.

    A `path` and the symlinks on its way start at the volume's root, and cannot leave it. Reads see
    the present version, so call `Sandboxes.save_volumes` first if the volume is not saved. A change
    happens whole or not at all, and is durable once it returns. Changes raise ConflictError while
    the volume has a writer, and reads too raise it while the volume has lost writes.
    """

    async def create(self, owner: str, request: VolumeRequest) -> Volume:
        """Raises AlreadyExistsError if the owner has a volume of that name."""

    async def list(self, owner: str) -> Sequence[Volume]:
        """The owner's volumes, by name."""

    async def get(self, owner: str, volume: str) -> Volume: ...

    async def token(self, volume: Volume) -> str:
        """What opens this volume's files without an API key, until the key changes."""

    async def authorize(self, volume_id: str, token: str) -> Volume:
        """The volume, if that is its token. Raises NotFoundError or UnauthenticatedError."""

    async def set_read_only(self, owner: str, volume: str, read_only: bool) -> Volume: ...

    async def accept_loss(self, owner: str, volume: str) -> Volume:
        """Make a volume that has lost writes usable, with the last version that is left."""

    async def delete(self, owner: str, volume: str) -> None:
        """Read-only mounts keep their files. Raises ConflictError if the volume has a writer."""

    async def stat(self, owner: str, volume: str, path: str) -> VolumeEntry: ...

    async def list_dir(
        self, owner: str, volume: str, path: str, depth: int
    ) -> Sequence[VolumeEntry]: ...

    async def read(self, owner: str, volume: str, path: str) -> AsyncGenerator[bytes]:
        """A file's content. The caller must close the generator."""

    async def write(
        self,
        owner: str,
        volume: str,
        path: str,
        attributes: Attributes,
        content: AsyncIterable[bytes],
        *,
        force: bool = False,
    ) -> VolumeEntry:
        """Make a file. With `force`, also make its parents, and replace a file that exists."""

    async def make_dir(
        self, owner: str, volume: str, path: str, attributes: Attributes, *, force: bool = False
    ) -> VolumeEntry:
        """With `force`, also make the parents, and leave a folder that exists as it is."""

    async def set_attributes(
        self, owner: str, volume: str, path: str, attributes: Attributes
    ) -> VolumeEntry: ...

    async def remove(self, owner: str, volume: str, path: str) -> None:
        """Remove a file, or a folder with all that it holds."""


@runtime_checkable
class VolumeMachine(Protocol):
    """A `Machine` that mounts volumes. This is optional. Both methods raise AenvError.

    Each disk is in `MachineSpec.volumes`, unless the machine was a blank. A save keeps the mounts,
    and writes back the writable disks, which the core then clones. `has_lost_writes` covers them.
    """

    async def mount_volume(self, disk: VolumeDisk) -> None:
        """Mount the disk's folder `/volumes/ID` in the running guest. Makes missing folders.

        A blank gets this call before `give_disks`, only for read-only disks, and mounts them then.
        """

    async def flush_volumes(self) -> None:
        """Write all that the frozen or ended guest has written to its volumes' disks."""
