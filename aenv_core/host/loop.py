"""Loop devices that detach by themselves once nothing holds or mounts them."""

import errno
import fcntl
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

_GET_STATUS, _CONFIGURE, _GET_FREE = 0x4C05, 0x4C0A, 0x4C82
_READ_ONLY, _AUTOCLEAR, _DIRECT_IO = 1, 4, 16
_INFO_SIZE = 232
# struct loop_config: the file, the block size, then a loop_info64 of which only the flags are set.
_CONFIG = struct.Struct("=II52xI240x")
_BLOCK_SIZE = 4096
_ATTEMPTS = 100

# The kernel offers the same free device to all who ask before one takes it.
_claiming = threading.Lock()


class LoopDevice:
    """While this is open, `path` cannot come to mean another file."""

    def __init__(self, path: Path, fd: int) -> None:
        self.path = path
        self._fd = fd

    def close(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)


def attach_loop(file: Path, *, read_only: bool) -> LoopDevice:
    """Serve a file with direct I/O, so that its pages are cached only once."""
    access = os.O_RDONLY if read_only else os.O_RDWR
    flags = _AUTOCLEAR | _DIRECT_IO | (_READ_ONLY if read_only else 0)
    with (
        open(os.open(file, access), "rb", buffering=0) as backing,
        open("/dev/loop-control", "rb", buffering=0) as control,
        _claiming,
    ):
        for _ in range(_ATTEMPTS):
            path = Path(f"/dev/loop{fcntl.ioctl(control, _GET_FREE)}")
            fd = -1
            try:
                fd = os.open(path, access)
                fcntl.ioctl(fd, _CONFIGURE, _CONFIG.pack(backing.fileno(), _BLOCK_SIZE, flags))
            except OSError as error:
                LoopDevice(path, fd).close()
                if error.errno not in (errno.EBUSY, errno.ENXIO):  # another program took it
                    raise
            else:
                return LoopDevice(path, fd)
    raise OSError(errno.EBUSY, "no loop device stayed free long enough")


def reopen_loop(path: Path, file: Path) -> LoopDevice | None:
    """Hold a device again, if it still serves that file."""
    fd = -1
    with suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        served = struct.unpack_from("=QQ", fcntl.ioctl(fd, _GET_STATUS, bytes(_INFO_SIZE)))
        status = file.stat()
        if served == (status.st_dev, status.st_ino):
            return LoopDevice(path, fd)
    LoopDevice(path, fd).close()
    return None
