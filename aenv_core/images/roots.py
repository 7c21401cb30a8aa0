"""Mounts what earlier layers left, so that the next layers can be unpacked onto it.

No mount is in the host's mount table, so a crash leaves none behind. All calls block.
"""

import os
import stat
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_core.host.descriptors import closing_fd
from aenv_core.host.loop import attach_loop, become_only_writer
from aenv_core.host.mounts import mount_detached, sync_filesystem
from aenv_core.host.namespaces import CLONE_FS, CLONE_NEWNS, unshare
from aenv_core.host.syscalls import checked, libc

_READ_ONLY, _NO_SUID_OR_DEVICES, _ALL_PRIVATE = 1, 2 | 4, 1 << 14 | 1 << 18
# Without an index, redirects or copies of metadata alone, the upper folder is a valid lower one.
_OVERLAY = "upperdir=upper,workdir=work,index=off,redirect_dir=off,metacopy=off,xino=on,volatile"
_OPAQUE = "trusted.overlay.opaque"
_MAX_EXT4_LINKS = 65000


class LowerDiskError(OSError):
    """A disk of earlier layers does not mount."""


@dataclass(frozen=True)
class Root:
    """A folder to unpack into, and how much earlier layers have put there."""

    path: Path
    used_bytes: int = 0
    used_entries: int = 0


def make_empty_root(folder: Path) -> Root:
    folder.mkdir()
    folder.chmod(0o755)
    os.chown(folder, 0, 0)
    return Root(folder)


@contextmanager
def overlay_root(below: Sequence[Path], folder: Path) -> Iterator[Root]:
    """Joins the disks, given from the top down. What changes is left in `folder / "upper"`."""
    # The thread gets a mount namespace of its own, which ends with the thread.
    with ThreadPoolExecutor(1) as thread:
        descriptor, usages = thread.submit(_mount_overlay, below, folder).result()
    with closing_fd(descriptor):
        yield _root(descriptor, usages)
    _keep_only_layer_marks(folder / "upper")


@contextmanager
def disk_root(disk: Path) -> Iterator[Root]:
    """Mounts an ext4 for writing. After the block, the file holds all that was written."""
    with closing(attach_loop(disk, read_only=False)) as loop:
        mount = mount_detached("ext4", loop.path, ["noinit_itable"])
    with closing_fd(mount), closing_fd(os.open(".", os.O_RDONLY, dir_fd=mount)) as descriptor:
        yield _root(descriptor, [os.statvfs(descriptor)])
        sync_filesystem(descriptor)  # since unmounting reports no failed write
    with disk.open("rb") as file:
        become_only_writer(file)


def _root(descriptor: int, usages: Sequence[os.statvfs_result]) -> Root:
    return Root(
        Path(f"/proc/{os.getpid()}/fd/{descriptor}"),
        sum((usage.f_blocks - usage.f_bfree) * usage.f_frsize for usage in usages),
        sum(usage.f_files - usage.f_ffree for usage in usages),
    )


def _mount(filesystem: str, source: str, point: str, flags: int, options: str = "") -> None:
    words = os.fsencode(source), point.encode(), filesystem.encode()
    checked(libc().mount(*words, flags, options.encode()), f"mount {source}")


def _mount_overlay(below: Sequence[Path], folder: Path) -> tuple[int, list[os.statvfs_result]]:
    lowers = [str(depth) for depth in range(len(below))]
    with ExitStack() as loops:
        devices = [
            disk
            if disk.is_block_device()
            else loops.enter_context(closing(attach_loop(disk, read_only=True))).path
            for disk in below
        ]
        unshare(CLONE_FS | CLONE_NEWNS)
        _mount("", "none", "/", _ALL_PRIVATE)
        os.chdir(folder)
        for name in (*lowers, "work", "root"):
            Path(name).mkdir(exist_ok=True)
        for name, device in zip(lowers, devices, strict=True):
            try:
                _mount("ext4", str(device), name, _READ_ONLY | _NO_SUID_OR_DEVICES)
            except OSError as error:
                raise LowerDiskError(*error.args) from error
    make_empty_root(Path("upper"))
    options = f"lowerdir={':'.join(lowers)},{_OVERLAY}"
    _mount("overlay", "overlay", "root", _NO_SUID_OR_DEVICES, options)
    usages = [os.statvfs(name) for name in lowers]
    return os.open("root", os.O_RDONLY), usages


def _keep_only_layer_marks(upper: Path) -> None:
    """Drops overlayfs's notes on where files were copied from, which name this host's disks."""
    for folder, _, names, descriptor in os.fwalk(upper):
        _drop_notes(folder)
        times = os.stat(descriptor)
        for name in names:
            status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
            _drop_notes(f"/proc/self/fd/{descriptor}/{name}")
            # overlayfs makes all whiteouts links to one, and mke2fs lets the count overflow.
            if status.st_nlink > _MAX_EXT4_LINKS and stat.S_ISCHR(status.st_mode):
                os.unlink(name, dir_fd=descriptor)
                os.mknod(name, status.st_mode, status.st_rdev, dir_fd=descriptor)
                os.utime(descriptor, ns=(times.st_atime_ns, times.st_mtime_ns))


def _drop_notes(path: str) -> None:
    for name in os.listxattr(path, follow_symlinks=False):
        if name.startswith("trusted.overlay.") and name != _OPAQUE:
            os.removexattr(path, name, follow_symlinks=False)
