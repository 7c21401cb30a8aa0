"""The disks of a container's volumes, which it mounts as it would a group's. All calls block."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from aenv_container.launch import PRIVATE_FLAGS
from aenv_container.private_disks import PrivateDisks
from aenv_container.shared_disks import SharedDisks
from aenv_core.host.files import clone
from aenv_core.host.loop import reopen_loop
from aenv_core.host.mounts import (
    mount_detached,
    opened_filesystem,
    sync_filesystem,
    trim_filesystem,
)
from aenv_core.model.volume import VOLUME, VolumeDisk

_SMALLEST_HOLE = 64 << 10


class VolumeRecord(BaseModel):
    file: Path
    device: Path
    read_only: bool


def has_lost_writes(device: Path) -> bool:
    # ext4 counts a write that its device refused as a warning, and bad metadata as an error.
    folder = Path("/sys/fs/ext4", device.name)
    with suppress(FileNotFoundError):  # the container has just ended
        return any(int((folder / f"{kind}_count").read_text()) for kind in ("warning", "errors"))
    return False


def volume_devices(devices: Mapping[str, Path]) -> dict[str, Path]:
    """By volume id, those of a container's devices that `Volumes.devices` gave."""
    found = ((name, device) for name, device in devices.items() if name.startswith(VOLUME))
    return {name.removeprefix(VOLUME): device for name, device in found}


class Volumes:
    """Keeps the volumes' devices until `held` closes. `records` has them by volume id."""

    def __init__(self, shared: SharedDisks, private: PrivateDisks, held: ExitStack) -> None:
        self._shared, self._private = shared, private
        self._held = held.enter_context(ExitStack())
        self.records: dict[str, VolumeRecord] = {}
        self.for_blank: list[str] = []
        """The launcher's options for the mounts that a blank gets with its disks."""

    @property
    def devices(self) -> dict[str, Path]:
        return {VOLUME + name: record.device for name, record in self.records.items()}

    @property
    def _writable(self) -> dict[str, VolumeRecord]:
        return {name: record for name, record in self.records.items() if not record.read_only}

    def open(self, disks: Iterable[VolumeDisk]) -> None:
        for disk in disks:
            if disk.mount.volume_id not in self.records:
                self._open(disk.mount.volume_id, disk.file, disk.mount.read_only, None)

    def take_over(self, records: Mapping[str, VolumeRecord]) -> None:
        for name, record in records.items():
            self._open(name, record.file, record.read_only, record.device)

    def _open(self, name: str, file: Path, read_only: bool, earlier: Path | None) -> None:
        if read_only:
            device = self._held.enter_context(self._shared.device_of(file, earlier))
        else:
            loop = reopen_loop(earlier, file) if earlier else None
            if earlier and not loop:
                raise OSError(errno.ENXIO, f"the disk of volume {name} is no longer attached")
            device = self._held.enter_context(self._private.device_of(file, loop))
            # This mount outlasts a guest that dies, and then still tells of failed writes.
            self._held.callback(os.close, mount_detached("ext4", device, PRIVATE_FLAGS))
        self.records[name] = VolumeRecord(file=file, device=device, read_only=read_only)

    def has_lost_writes(self) -> bool:
        return any(has_lost_writes(record.device) for record in self._writable.values())

    def flush(self) -> None:
        for record in self._writable.values():
            with opened_filesystem("ext4", record.device) as root:
                sync_filesystem(root)
                trim_filesystem(root, _SMALLEST_HOLE)  # or the store would keep deleted files
        if self.has_lost_writes():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    @contextmanager
    def for_restore_check(self, beside: Path) -> Iterator[dict[str, Path]]:
        """`devices`, with a scratch clone in place of each writable disk."""
        devices = self.devices
        with ExitStack() as stack:
            for name, record in self._writable.items():
                copy = beside.with_name(f"{beside.name}.rehearsal-{name}")
                stack.callback(copy.unlink, missing_ok=True)
                clone(record.file, copy)
                devices[VOLUME + name] = stack.enter_context(self._private.device_of(copy))
            yield devices
