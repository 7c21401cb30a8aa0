"""Starts and ends holders, from which the copies of one save inherit their pages.

additions/aenv-holder.c is the holder. Copies lose nothing when it ends: they go on sharing their
pages with each other, and later copies get a new holder. All calls block, and are thread-safe.
"""

import os
import select
import shutil
import socket
import tempfile
import threading
import time
from array import array
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from aenv_container.criu.areas import TABLE, AreaTable
from aenv_container.criu.images import take_out_ids
from aenv_container.criu.pack import PACK, PackIndex, unpack
from aenv_container.criu.worker import Criu
from aenv_container.launch import Launcher, run_launcher
from aenv_container.memory_limits import host_memory
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_fd
from aenv_core.model.machine import MachineSpec

_WORTH_SHARING = 2 << 20
_SECONDS_WITHOUT_COPIES, _SECONDS_WITH_COPIES = 10, 300
_MAX_GENERATION = 16  # each one makes the kernel's forks slower
_SPARE_MEMORY = 0.2
"""With a smaller part of the host's memory available, a holder ends once no restore needs it."""


class Share(NamedTuple):
    """What one restore needs to inherit its pages."""

    holder: int
    """The holder's socket."""
    images: Path
    """The save's images, unpacked once for all its restores."""
    ids_magic: bytes
    cgroup_inode: int


@dataclass
class _Holder:
    key: str
    pack: Path
    used: Mapping[tuple[str, int], int] = field(default_factory=dict)
    """How many bytes it holds of each large file, by the file's name and inode."""
    generation: int = 0
    """How many holders it descends from."""
    folder: Path | None = None
    ids_magic: bytes = b""
    link: socket.socket | None = None
    cleanup: ExitStack = field(default_factory=ExitStack)
    starting: threading.Lock = field(default_factory=threading.Lock)
    restores: int = 0
    copies: int = 0
    used_at: float = 0

    def is_alive(self) -> bool:
        """A holder never writes, so its socket has an event only once it has ended."""
        if not self.link:
            return False
        ending = select.poll()
        ending.register(self.link, select.POLLIN)
        return not ending.poll(0)

    def is_needed(self) -> bool:
        seconds = _SECONDS_WITH_COPIES if self.copies else _SECONDS_WITHOUT_COPIES
        return time.monotonic() < self.used_at + seconds and os.path.exists(self.pack)


class Holders:
    def __init__(self, launcher: Launcher, cgroup: Cgroup, scratch: Path) -> None:
        self._launcher = launcher
        self._cgroup = cgroup
        self._scratch = scratch
        self._holders: dict[object, _Holder] = {}
        self._lock = threading.Lock()

    @contextmanager
    def share(
        self, criu: Criu, spec: MachineSpec, index: PackIndex, copy: ExitStack, *, has_room: bool
    ) -> Iterator[Share | None]:
        """For one restore. `copy` closes when the restored container ends.

        A holder has no memory limit, so no new one starts unless the host `has_room` for the save.
        """
        key, files = spec.sharing_key, spec.memory
        if key is None or not criu.has_patches or index.area_bytes < _WORTH_SHARING:
            yield None
            return
        # A damaged file is replaced under its name. `unpack` reports a missing one.
        inodes = {name: at.stat().st_ino for name, at in files.items() if at.exists()}
        identity = key, index.id, frozenset(inodes.items())
        if not (has_room or identity in self._holders):
            yield None
            return
        with self._lock:
            holder = self._holders.setdefault(identity, _Holder(key, files[PACK]))
            holder.restores += 1
            holder.copies += 1
        copy.callback(self._forget_copy, holder)
        try:
            with holder.starting:
                holder.folder = folder = holder.folder or self._unpack(holder, files, index, inodes)
                if not (holder.link and holder.is_alive()):
                    holder.link = self._start(criu, holder, folder / "pages")
                link = holder.link.dup()
            with link:
                inode = os.stat(self._cgroup.memory_folder).st_ino
                yield Share(link.fileno(), folder / "images", holder.ids_magic, inode)
        finally:
            with self._lock:
                holder.restores -= 1
                holder.used_at = time.monotonic()

    def _forget_copy(self, holder: _Holder) -> None:
        with self._lock:
            holder.copies -= 1

    def _unpack(
        self,
        holder: _Holder,
        files: Mapping[str, Path],
        index: PackIndex,
        inodes: Mapping[str, int],
    ) -> Path:
        """Make a folder with `images` for the workers, and `pages` for the holder itself."""
        folder = Path(tempfile.mkdtemp(prefix="holder-", dir=self._scratch))
        holder.cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        for name in ("images", "pages"):
            (folder / name).mkdir()
        unpack(files, images := folder / "images")
        holder.ids_magic, used = take_out_ids(images), AreaTable.of_folder(images).used()
        for name in (TABLE, *used):
            (folder / "pages" / name).symlink_to(
                files[name] if name in index.large else images / name
            )
        holder.used = {(name, inodes[name]): used[name] for name in used if name in index.large}
        return folder

    def _start(self, criu: Criu, holder: _Holder, pages: Path) -> socket.socket:
        """Returns at once. The holder answers restores when it has read its pages."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        holder.cleanup.enter_context(ours)
        with theirs:
            if not self._fork_relative(holder, pages, theirs):
                holder.generation = 0
                self._cgroup.create(favoured=True)
                command = self._launcher.to_hold(criu.program, self._cgroup, pages)
                with closing_fd(os.memfd_create("log")) as log:
                    run_launcher(command, stdin=theirs.fileno(), stderr=log)
        return ours

    def _fork_relative(self, holder: _Holder, pages: Path, its_socket: socket.socket) -> bool:
        """Have the holder that has the most of the same pages fork this one, if any has some."""

        def in_common(other: _Holder) -> int:
            return sum(min(size, other.used.get(file, 0)) for file, size in holder.used.items())

        with self._lock:
            same_key = (each for each in self._holders.values() if each.key == holder.key)
            others = [each for each in same_key if each.generation < _MAX_GENERATION]
            relative = max(
                filter(_Holder.is_alive, filter(in_common, others)), key=in_common, default=None
            )
            if not (relative and relative.link):
                return False
            try:
                flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                descriptor = (
                    socket.SOL_SOCKET,
                    socket.SCM_RIGHTS,
                    array("i", [its_socket.fileno()]),
                )
                relative.link.sendmsg([os.fsencode(pages)], [descriptor], flags)
            except OSError:
                return False
            holder.generation = relative.generation + 1
            return True

    def end_unneeded(self, *, everything: bool = False) -> None:
        if not self._holders:
            return
        total, available = host_memory()
        everything |= available < total * _SPARE_MEMORY
        # Without the lock, since a look at a file that loads on demand may stall.
        unneeded = [
            key for key, each in list(self._holders.items()) if everything or not each.is_needed()
        ]
        for key in unneeded:
            with self._lock:
                holder = self._holders.get(key)
                if not holder or holder.restores:
                    continue
                del self._holders[key]
            if holder.folder:  # first, so that nothing is left once the process has ended
                shutil.rmtree(holder.folder, ignore_errors=True)
            holder.cleanup.close()
