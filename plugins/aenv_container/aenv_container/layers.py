"""Names a container's disks, and reads them from the host, whose kernel has mounted them."""

import errno
import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from aenv_core.host.changes import READ_SECONDS
from aenv_core.host.descriptors import closing_fd
from aenv_core.host.mounts import mount_detached

MAX_IMAGE_DISKS = 16
"""Each disk adds a mount to every start, and a place to look to every lookup of a missing file."""
_BELOW_IMAGE = [f"image{depth}" for depth in range(1, MAX_IMAGE_DISKS)]
_LAYERS = {"private": "upper", "template": "upper"} | dict.fromkeys(["image", *_BELOW_IMAGE], ".")


def shared_files(image: Path, template: Path | None, below: Sequence[Path]) -> dict[str, Path]:
    """The read-only disks, by the names that the launcher knows them by."""
    files = {"image": image} | {_BELOW_IMAGE[nth]: disk for nth, disk in enumerate(below)}
    return files | ({"template": template} if template else {})


def read_layers(agent: Path, devices: Mapping[str, Path], request: bytes) -> bytes:
    """Blocks. See `LayeredMachine.read_layers`."""
    with ExitStack() as held:
        folders = {}
        for role in filter(devices.__contains__, _LAYERS):
            mount = mount_detached("ext4", devices[role], [] if role == "private" else ["ro"])
            folders[held.enter_context(closing_fd(mount))] = (
                f"/proc/self/fd/{mount}/{_LAYERS[role]}"
            )
        try:
            result = subprocess.run(
                [agent, "changes", *folders.values()],
                input=request,
                stdout=subprocess.PIPE,
                pass_fds=list(folders),
                timeout=READ_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT)) from None
    if code := result.returncode:
        raise OSError(code, os.strerror(code) if code > 0 else f"signal {-code} ended its reader")
    return result.stdout
