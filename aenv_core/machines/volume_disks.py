"""The disks of a machine's volumes. A writable one is a clone that lies beside the private disk."""

import asyncio
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from itertools import combinations
from pathlib import Path, PurePosixPath

from aenv_core.guest.files import GuestFiles
from aenv_core.host.files import clone
from aenv_core.host.tasks import gather_or_cancel
from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.volume import VolumeDisk, VolumeMount
from aenv_core.snapshots.work import explaining_os_errors


def beside(disk: Path, snapshot: Snapshot) -> dict[str, Path]:
    """By role, the paths of the writable volumes' disks that go with that private or saved disk."""
    writable = (mount for mount in snapshot.volumes if not mount.read_only)
    return {each.role: disk.with_name(f"{disk.name}.{each.volume_id}") for each in writable}


def hold_writable(private: Path, snapshot: Snapshot, held: AsyncExitStack) -> dict[str, Path]:
    """`beside`, for disks that are deleted when `held` closes."""
    paths = beside(private, snapshot)
    for path in paths.values():
        held.push_async_callback(asyncio.to_thread, path.unlink, missing_ok=True)
    return paths


async def clone_all(sources: Mapping[str, Path], targets: Mapping[str, Path]) -> None:
    """Give each target the content of the source with its role."""
    for role, target in targets.items():
        with explaining_os_errors("cannot copy a volume's disk"):
            await asyncio.to_thread(_replace_by_clone, sources[role], target)


def _replace_by_clone(source: Path, target: Path) -> None:
    target.unlink(missing_ok=True)
    clone(source, target)


def disks_of(snapshot: Snapshot, paths: Mapping[str, Path]) -> tuple[VolumeDisk, ...]:
    counts, disks = Counter[bool](), []
    for mount in snapshot.volumes:
        disks.append(VolumeDisk(mount, paths[mount.role], counts[mount.read_only]))
        counts[mount.read_only] += 1
    return tuple(disks)


def unmounted(snapshot: Snapshot, paths: Mapping[str, Path]) -> tuple[VolumeDisk, ...]:
    """The disks that a machine has yet to mount when it has started from the snapshot."""
    return disks_of(snapshot, paths)[snapshot.volumes_in_memory if snapshot.memory else 0 :]


def require_apart(one: str, other: str) -> None:
    if PurePosixPath(one).is_relative_to(other) or PurePosixPath(other).is_relative_to(one):
        raise InvalidRequestError(f"the mounts at {one} and {other} overlap")


async def require_apart_in_guest(files: GuestFiles, mounts: Sequence[VolumeMount]) -> None:
    """A symlink can lead two paths to one place, where a volume would hide the other."""

    async def real_path(path: str) -> str:
        real = "/"
        for name in path.split("/")[1:]:
            found = await files.find(real := posixpath.join(real, name))
            real = (found and found.symlink_target) or real
        return real

    if len(mounts) > 1:
        paths = await gather_or_cancel(real_path(mount.path) for mount in mounts)
        try:
            for pair in combinations(paths, 2):
                require_apart(*pair)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"through the template's symlinks, {error}") from None
