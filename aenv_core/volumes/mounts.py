"""Turns a create's mounts into a snapshot that has the volumes' disks, beside the template's."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import combinations

from aenv_core.catalog import volumes as queries
from aenv_core.machines.volume_disks import require_apart
from aenv_core.model.errors import ConflictError, InvalidRequestError, NotFoundError
from aenv_core.model.group import Group
from aenv_core.model.snapshot import Snapshot, StoredFile
from aenv_core.model.volume import MAX_VOLUME_MOUNTS, VOLUMES_LABEL, MountRequest, VolumeMount
from aenv_core.snapshots.service import SnapshotService
from aenv_core.volumes.publisher import VolumePublisher
from aenv_core.volumes.records import check_name

_MAX_REMEMBERED = 4096


def mounts_in_label(labels: Mapping[str, str]) -> list[MountRequest]:
    mounts = []
    for text in filter(None, map(str.strip, labels.get(VOLUMES_LABEL, "").split(","))):
        name, _, path = text.removesuffix(":ro").partition(":")
        if not path or ":" in path:
            raise InvalidRequestError(
                f"the label {VOLUMES_LABEL} has {text[:80]!r}, and not NAME:PATH or NAME:PATH:ro"
            )
        mounts.append(MountRequest(name, path, text.endswith(":ro") or None))
    return mounts


@dataclass(eq=False, repr=False)
class VolumeMounts:
    _snapshots: SnapshotService
    publisher: VolumePublisher

    def __post_init__(self) -> None:
        self._made: dict[tuple[str, tuple[VolumeMount, ...], tuple[StoredFile, ...]], str] = {}
        """Equal creates get the same snapshot, since the warm pool goes by a snapshot's id."""

    async def add_to(
        self, owner: str, base: Snapshot, asked: Sequence[MountRequest], held: ExitStack
    ) -> Snapshot:
        """`base` with those mounts after its own. Held until `held` closes."""
        mounts, disks = list(base.volumes), dict[str, StoredFile]()
        for each in asked:
            check_name(each.name)
            volume, version = await self.publisher.present(owner, each.name, held)
            read_only = volume.read_only if each.read_only is None else each.read_only
            if not read_only:
                queries.require_writable(volume)
            elif volume.writer and not volume.is_saved:
                raise ConflictError(
                    f"sandbox {volume.writer} has volume {volume.name} mounted writable: "
                    "kill it, or pause it and wait until the pause has reached the disk"
                )
            mount = VolumeMount(volume.id, volume.name, each.path, read_only)
            # A snapshot's sandbox had this very mount, and a caller may name it again.
            if mount not in base.volumes or version.files[mount.role] != base.files[mount.role]:
                _require_not_inherited(mount, base)
                mounts.append(mount)
                disks |= version.files
        if not disks:
            return base
        _check_together(mounts)
        key = base.id, tuple(mounts), tuple(disks.values())
        if made_id := self._made.get(key):
            with suppress(NotFoundError):  # it has been collected
                made = await self._snapshots.snapshot(made_id)
                held.enter_context(self._snapshots.hold(made))
                return made
        whole = replace(base, files={**base.files, **disks}, volumes=tuple(mounts))
        made = await self._snapshots.add(owner, whole, {}, held, parents=[base.id])
        if len(self._made) >= _MAX_REMEMBERED:
            del self._made[next(iter(self._made))]
        self._made[key] = made.id
        return made


def _require_not_inherited(mount: VolumeMount, base: Snapshot) -> None:
    """The snapshot's processes may have the earlier files open, so those cannot be replaced."""
    if mount.read_only and any(
        (own.name, own.path) == (mount.name, mount.path) for own in base.volumes
    ):
        raise InvalidRequestError(
            f"volume {mount.name} has changed since this snapshot or template mounted it at "
            f"{mount.path}: leave the mount out to get the earlier files, or make a new snapshot"
        )


def _check_together(mounts: Sequence[VolumeMount]) -> None:
    if len(mounts) > MAX_VOLUME_MOUNTS:
        raise InvalidRequestError(f"a sandbox mounts at most {MAX_VOLUME_MOUNTS} volumes")
    for one, other in combinations(mounts, 2):
        if one.volume_id == other.volume_id:
            raise InvalidRequestError(f"volume {one.name} is mounted at {one.path} already")
        require_apart(one.path, other.path)


def check_beside_group(mounts: Sequence[VolumeMount], group: Group) -> None:
    """The main member has the volumes, and must hide none behind a mount of its own."""
    for mount in mounts:
        for own in group.main.mounts:
            require_apart(mount.path, own.path)
