"""Applies one layer's entries to the root folder. Only for a process that has chrooted."""

import errno
import os
import shutil
import stat
import tarfile

from aenv_core.images.failures import one_line
from aenv_core.images.tarstream import DAMAGE, TarStream
from aenv_core.model.errors import ImageError

WHITEOUT = ".wh."
OPAQUE = ".wh..wh..opq"
AUFS_METADATA = "/.wh..wh."
XATTR_RECORD = "SCHILY.xattr."
# Other attributes could affect the host: trusted.overlay.* steers overlayfs, for one.
KEPT_XATTRS = ("user.", "security.capability", "system.posix_acl_")
NODE_TYPES = {
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}
MAX_ENTRIES = 5_000_000
"""The limit for all the layers of an image together."""
MAX_ID = 2**32 - 2
MAX_TIME = 2**31 - 1  # mke2fs keeps 32 bits.


class Changeset:
    def __init__(self, stream: TarStream, max_entries: int) -> None:
        self.entries_left = max_entries
        self.dropped_xattrs: set[str] = set()
        self._stream = stream
        self._written = {"/"}
        """This layer's paths and their parents, which its own whiteouts don't touch."""
        self._own_folders: set[str] = set()
        """Folders in which nothing of a lower layer is left."""
        self._folder_times: dict[str, float] = {}
        self._real_folders: dict[str, str] = {}
        self._linked_paths: dict[tuple[int, int], list[str]] | None = None

    def apply(self) -> None:
        for entry in self._stream.entries():
            self._count_entry()
            try:
                self._apply(entry)
            except DAMAGE:  # First, since BadGzipFile is an OSError too.
                raise
            except (OSError, ValueError, OverflowError, RecursionError) as error:
                if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise
                cause = error.strerror if isinstance(error, OSError) else error
                raise ImageError(f"{one_line(entry.name, 200)}: {one_line(cause)}") from error
        for folder, time in self._folder_times.items():
            if _is_folder(folder) and os.path.realpath(folder) == folder:
                os.utime(folder, (time, time))

    def _count_entry(self) -> None:
        self.entries_left -= 1
        if self.entries_left < 0:
            raise ImageError(f"the image has more than {MAX_ENTRIES} entries")

    def _apply(self, entry: tarfile.TarInfo) -> None:
        written_folder, name = os.path.split(_absolute(entry.name))
        if not name or AUFS_METADATA in written_folder:
            return  # As under Docker, no layer sets the root's own mode or owner.
        if f"/{WHITEOUT}" in written_folder:
            raise ValueError("it lies inside a whiteout")
        folder = self._real_folder(written_folder)
        if name == OPAQUE:
            self._make_folder(folder)
            self._hide_lower(folder)
        elif name.startswith(WHITEOUT):
            self._white_out(folder, name.removeprefix(WHITEOUT))
        elif entry.ischr() and entry.devmajor == entry.devminor == 0:
            self._white_out(folder, name)  # The way that overlayfs writes one.
        else:
            self._make_folder(folder)
            self._write(entry, os.path.join(folder, name))

    def _real_folder(self, folder: str) -> str:
        if folder not in self._real_folders:
            self._real_folders[folder] = os.path.realpath(folder)
        return self._real_folders[folder]

    def _make_folder(self, folder: str) -> None:
        if folder not in self._written:
            self._make_folder(os.path.dirname(folder))
            if not os.path.lexists(folder):
                self._count_entry()
                os.mkdir(folder)
                self._set_metadata(folder, _implied_folder())
            self._written.add(folder)
        if folder not in self._folder_times:
            self._folder_times[folder] = os.lstat(folder).st_mtime

    def _white_out(self, folder: str, name: str) -> None:
        if name in ("", ".", ".."):
            raise ValueError("this whiteout names no file")
        if os.path.lexists(path := os.path.join(folder, name)):
            self._make_folder(folder)
            self._hide_lower(path)

    def _hide_lower(self, path: str) -> None:
        if path not in self._written:
            self._remove(path)
        elif path not in self._own_folders and _is_folder(path):
            self._own_folders.add(path)
            for name in os.listdir(path):
                self._hide_lower(os.path.join(path, name))

    def _remove(self, path: str) -> None:
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            for folder, folders, files in os.walk(path) if path in self._written else ():
                self._written.difference_update(f"{folder}/{name}" for name in folders + files)
            shutil.rmtree(path)
        else:
            os.unlink(path)
        if not stat.S_ISREG(mode):
            self._real_folders.clear()

    def _write(self, entry: tarfile.TarInfo, path: str) -> None:
        if entry.islnk():
            folder, name = os.path.split(_absolute(entry.linkname))
            target = os.path.join(self._real_folder(folder), name)
            if not os.path.lexists(target):
                raise ValueError(f"it is a hard link to {entry.linkname}, which does not exist")
            if target == path:
                return
        # Never written in place: the old file may have other names, or be a device.
        merges = entry.isdir() and _is_folder(path)
        if not merges and os.path.lexists(path):
            self._remove(path)
        self._written.add(path)
        if entry.islnk():
            self._link(target, path)
            return
        if not merges:
            self._create(entry, path)
        self._set_metadata(path, entry)

    def _link(self, target: str, path: str) -> None:
        """On overlayfs, a link to a lower file copies it. Its other names must follow the copy."""
        old = os.lstat(target)
        os.link(target, path, follow_symlinks=False)
        if old.st_nlink == 1 or os.path.samestat(old, os.lstat(target)):
            return
        if self._linked_paths is None:
            self._linked_paths = _linked_paths()
        for other in self._linked_paths.get((old.st_dev, old.st_ino), ()):
            if os.path.lexists(other) and os.path.samestat(old, os.lstat(other)):
                folder = os.path.dirname(other)
                self._folder_times.setdefault(folder, os.lstat(folder).st_mtime)
                os.unlink(other)
                os.link(target, other, follow_symlinks=False)

    def _create(self, entry: tarfile.TarInfo, path: str) -> None:
        if entry.isdir():
            os.mkdir(path)
        elif entry.issym():
            os.symlink(entry.linkname, path)
            self._real_folders.clear()
        elif entry.type in NODE_TYPES:
            os.mknod(path, NODE_TYPES[entry.type], os.makedev(entry.devmajor, entry.devminor))
        elif entry.isreg():
            with open(path, "xb") as file:
                for offset, data in self._stream.content(entry):
                    file.seek(offset)
                    file.write(data)
                if entry.sparse is not None:
                    file.truncate(entry.size)
        else:
            raise ValueError(f"entries of the type {entry.type!r} are not supported")

    def _set_metadata(self, path: str, entry: tarfile.TarInfo) -> None:
        if not (0 <= entry.uid <= MAX_ID and 0 <= entry.gid <= MAX_ID):
            raise ValueError(f"its owner {entry.uid}:{entry.gid} is out of range")
        # In this order: a change of owner clears setuid bits and capabilities.
        os.lchown(path, entry.uid, entry.gid)
        self._set_xattrs(path, entry)
        if not entry.issym():
            os.chmod(path, stat.S_IMODE(entry.mode))
        time = int(min(max(entry.mtime, 0), MAX_TIME))
        os.utime(path, (time, time), follow_symlinks=False)
        if entry.isdir():
            self._folder_times[path] = time

    def _set_xattrs(self, path: str, entry: tarfile.TarInfo) -> None:
        # Existing attributes come from a lower layer, or from a parent's default ACL.
        for name in os.listxattr(path, follow_symlinks=False):
            if name.startswith(KEPT_XATTRS):
                os.removexattr(path, name, follow_symlinks=False)
        for record, value in entry.pax_headers.items():
            name = record.removeprefix(XATTR_RECORD)
            if name == record:
                continue
            if not name.startswith(KEPT_XATTRS) or not (entry.isreg() or entry.isdir()):
                self.dropped_xattrs.add(name)
                continue
            try:
                os.setxattr(path, name, value.encode(errors="surrogateescape"))
            except OSError as error:
                if error.errno == errno.ENOSPC and os.statvfs("/").f_bavail == 0:
                    raise
                cause = "it is too large" if error.errno == errno.ENOSPC else error.strerror
                raise ValueError(f"cannot set the attribute {name}: {cause}") from error


def _linked_paths() -> dict[tuple[int, int], list[str]]:
    """The paths of each file that has several, by its device and inode."""
    found: dict[tuple[int, int], list[str]] = {}
    for folder, folders, files in os.walk("/"):
        for path in (os.path.join(folder, name) for name in folders + files):
            status = os.lstat(path)
            if status.st_nlink > 1 and not stat.S_ISDIR(status.st_mode):
                found.setdefault((status.st_dev, status.st_ino), []).append(path)
    return found


def _absolute(name: str) -> str:
    return os.path.normpath("/" + name.lstrip("/"))


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _implied_folder() -> tarfile.TarInfo:
    entry = tarfile.TarInfo()
    entry.type, entry.mode = tarfile.DIRTYPE, 0o755
    return entry
