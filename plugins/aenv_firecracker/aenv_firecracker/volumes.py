"""A microVM's volumes. `native/drives.c` is the guest's side. All calls block.

Firecracker cannot add a drive to a running VM, but can give a drive another file. So every VM boots
with spare drives on an empty file, after all its other drives.
"""

from collections.abc import Mapping
from pathlib import Path

from aenv_core.model.errors import UnsupportedError
from aenv_core.model.machine import MachineSpec
from aenv_core.model.volume import VolumeDisk

# Each drive takes an interrupt line, of which x86 has 19 for all of a microVM's devices.
_MOST_OF_A_KIND = 2
EMPTY = "no-volume"
"""The name in the jail of the spare drives' file."""
SPARE_DRIVES = {
    f"{kind}{number}": kind == "readonly"
    for kind in ("readonly", "writable")
    for number in range(_MOST_OF_A_KIND)
}
"""Whether each drive is read-only, by its name."""


def drive_of(disk: VolumeDisk) -> str:
    return f"{'readonly' if disk.mount.read_only else 'writable'}{disk.number}"


def jail_files(spec: MachineSpec, *, read_only: bool) -> Mapping[str, Path]:
    """In the jail, a volume's disk has the name of its drive."""
    if any(disk.number >= _MOST_OF_A_KIND for disk in spec.volumes):
        raise UnsupportedError(
            f"a microVM mounts at most {_MOST_OF_A_KIND} volumes read-only, "
            f"and {_MOST_OF_A_KIND} writable"
        )
    return {drive_of(disk): disk.file for disk in spec.volumes if disk.mount.read_only == read_only}
