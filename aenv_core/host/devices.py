"""Devices whose driver the kernel loads when they are first opened."""

import os
import stat
from contextlib import suppress
from pathlib import Path

_MISC_MAJOR = 10
_MINORS = {"loop-control": 237, "fuse": 229, "net/tun": 200}


def has_device(name: str) -> bool:
    """Open `/dev/NAME`, and first make it if it is missing, as it can be in a container.

    A caller without root cannot try, and so learns only whether the file is there.
    """
    path = Path("/dev", name)
    with suppress(OSError):  # it is there already, or opening it fails next
        path.parent.mkdir(exist_ok=True)
        os.mknod(path, stat.S_IFCHR | 0o600, os.makedev(_MISC_MAJOR, _MINORS[name]))
    try:
        os.close(os.open(path, os.O_RDWR))
    except OSError as error:
        return isinstance(error, PermissionError) and os.geteuid() != 0
    return True
