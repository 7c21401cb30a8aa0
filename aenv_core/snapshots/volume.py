"""The folder of a node's disks, on a file system that can clone a file without copying it."""

import errno
import fcntl
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Callable, Collection
from contextlib import closing, suppress
from pathlib import Path

from aenv_core.durable import sync
from aenv_core.host.descriptors import closing_fd
from aenv_core.host.devices import has_device
from aenv_core.host.files import FICLONE, clone
from aenv_core.host.loop import attach_loop, become_only_writer
from aenv_core.host.mounts import knows_filesystem, mount, sync_filesystem, unmount
from aenv_core.host.programs import find_program
from aenv_core.host.shared import locked
from aenv_core.ids import new_id
from aenv_core.model.errors import AenvError, DiskFullError, SetupError
from aenv_core.model.node import Finding
from aenv_core.model.worker import ALONE, Worker

_SMALLEST_XFS = 1 << 30
_MAX_BLANKS = 16
# No journal and unwritten inode tables: a few blocks to clone, and nothing to replay.
_BLANK_EXT4 = (
    *("-t", "ext4", "-b", "4096", "-m", "0", "-O", "^has_journal,^resize_inode,sparse_super2"),
    *("-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0"),
)


def _can_clone(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as old, tempfile.TemporaryFile(dir=folder) as new:
        try:
            fcntl.ioctl(new, FICLONE, old.fileno())
        except OSError:
            return False
    return True


def _largest_file(folder: Path, wanted: int) -> int:
    """`wanted`, or about the most that a file can have there: 16 TiB on ext4, and 2 on ext3."""
    with tempfile.TemporaryFile(dir=folder) as file:
        while True:
            try:
                return file.truncate(wanted)
            except OSError as error:
                if error.errno not in (errno.EFBIG, errno.EINVAL) or wanted <= _SMALLEST_XFS:
                    raise
            wanted = max((wanted - wanted // 64) >> 20 << 20, _SMALLEST_XFS)


def _format(path: Path, size: int, program: str, *arguments: str) -> None:
    """Make a file system in a sparse file. The file appears only once it is whole."""
    draft = path.with_suffix(".draft")
    try:
        with draft.open("wb") as file:
            file.truncate(size)
        command = [find_program(program) or program, "-q", *arguments, str(draft)]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            kind = DiskFullError if os.strerror(errno.ENOSPC) in result.stderr else AenvError
            raise kind(f"{program} failed: {' '.join(result.stderr.split())}")
        sync(draft)
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


class Volume:
    """The node's folders for stored files and for machines' disks. All calls block."""

    def __init__(self, home: Path, worker: Worker = ALONE) -> None:
        self._home = home
        self._worker = worker
        self._root, self._xfs = home / "volume", home / "volume.xfs"
        self.files = self._root / "files"
        """Immutable: the disks and memory of snapshots."""
        self.private = self._root / "private"
        """Writable: the disks of running machines, and files being made."""
        self._blanks = self._root / "blank"
        self._formatting = threading.Lock()

    def open(self) -> None:
        """Where the home cannot clone, mount a sparse XFS file. It stays mounted until teardown."""
        self._root.mkdir(exist_ok=True)
        try:
            if not self._root.is_mount() and (self._xfs.exists() or not _can_clone(self._root)):
                if not self._xfs.exists():
                    size = max(shutil.disk_usage(self._home).total, _SMALLEST_XFS)
                    size = _largest_file(self._home, size)
                    _format(self._xfs, size, "mkfs.xfs", "-m", "reflink=1", "-s", "size=4096")
                with closing(attach_loop(self._xfs, read_only=False)) as loop:
                    # A copy of a home has the UUID of its original.
                    mount("xfs", loop.path, self._root, ["discard", "nouuid"])
            for folder in (self.files, self.private, self._blanks):
                folder.mkdir(exist_ok=True)
            # Each size asked for has one.
            if self._worker.is_main and len(list(self._blanks.iterdir())) > _MAX_BLANKS:
                self.sweep(self._blanks, ())
        except (OSError, AenvError) as error:
            raise SetupError(f"cannot prepare {self._root} ({error}): run `aenv doctor`") from error

    def teardown(self) -> None:
        """Returns once the kernel has finished with the XFS file, so that the home can be moved."""
        shutil.rmtree(self.private, ignore_errors=True)
        if not self._xfs.exists():
            return
        if self._root.is_mount():
            unmount(self._root)
        with suppress(OSError):
            self._root.rmdir()  # this ends the mount's copies in other mount namespaces
        with self._xfs.open("rb") as xfs:
            try:
                become_only_writer(xfs)
            except OSError:
                raise SetupError(f"a program still uses {self._root}; end it, and repeat") from None

    def new_name(self) -> str:
        """For `private`, in which a worker clears away only what has a name of its own."""
        return self._worker.own_id(new_id)

    def blank(self, size_mb: int) -> Path:
        path = self._blanks / str(size_mb)
        if path.exists():
            return path
        with self._formatting, locked(self._worker, "blank"):
            if not path.exists():
                with tempfile.TemporaryDirectory() as tree:
                    # Made at boot, these would land in far-apart block groups, each a read away.
                    for name in ("upper", "work"):
                        os.mkdir(Path(tree, name))
                        os.utime(Path(tree, name), (0, 0))
                    _format(path, size_mb << 20, "mke2fs", *_BLANK_EXT4, "-d", tree)
        return path

    def clone(self, source: Path, destination: Path) -> None:
        """Make a new file in the volume that shares the blocks of `source`."""
        clone(source, destination)

    def total_mb(self) -> int:
        return min(shutil.disk_usage(path).total for path in (self._home, self._root)) >> 20

    def free_mb(self) -> int:
        return min(shutil.disk_usage(path).free for path in (self._home, self._root)) >> 20

    def used_mb(self) -> int:
        return shutil.disk_usage(self._root).used >> 20

    def release_deleted(self, *, thorough: bool) -> None:
        """Have the space of what was deleted count as free now, and not at the next commit.

        XFS punches holes in its sparse file once its log is written, which syncing a changed folder
        does. Btrfs needs a whole sync, which can take long and so is done only if `thorough`.
        """
        # After a failure, the commit still comes by itself.
        with suppress(OSError), closing_fd(os.open(self.private, os.O_RDONLY)) as folder:
            if self._xfs.exists():
                os.utime(folder)
                os.fsync(folder)
            elif thorough:
                sync_filesystem(folder)

    @staticmethod
    def sweep(folder: Path, keep: Collection[str], is_own: Callable[[str], bool] = bool) -> None:
        for path in folder.iterdir():
            if path.name in keep or not is_own(path.name):
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def probe_volume(home: Path, reserved_mb: int) -> list[Finding]:
    existing = next(folder for folder in (home, *home.absolute().parents) if os.path.exists(folder))
    findings = []
    if not has_device("loop-control"):
        findings.append(Finding("failure", "the kernel has no loop devices", "run: modprobe loop"))
    if os.access(existing, os.W_OK) and not _needs_no_xfs(existing):
        cure = "or put the home on XFS or Btrfs"
        if not find_program("mkfs.xfs"):
            cure = f"run `apt install xfsprogs`, {cure}"
            findings.append(Finding("failure", "mkfs.xfs is not installed", cure))
        elif not knows_filesystem("xfs"):
            findings.append(Finding("failure", "the kernel has no XFS", f"modprobe xfs, {cure}"))
    free_mb = shutil.disk_usage(existing).free >> 20
    message = f"{existing} has {free_mb / 1024:.1f} GiB free"
    if free_mb > reserved_mb:
        return [*findings, Finding("ok", message)]
    cure = "free some space or move the home: no sandbox starts below sandboxes.reserved_disk_mb"
    return [*findings, Finding("warning", message, cure)]


def _needs_no_xfs(folder: Path) -> bool:
    try:
        return _can_clone(folder)
    except OSError:  # too full to try, which the check of free space reports
        return True
