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
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from aenv_container.criu.areas import TABLE, AreaTable
from aenv_container.criu.pack import PACK, PackIndex, read_member
from aenv_container.criu.worker import Criu
from aenv_container.launch import Launcher, run_launcher
from aenv_container.memory_limits import host_memory
from aenv_core.host.cgroups import Cgroup
from aenv_core.model.machine import MachineSpec

_WORTH_SHARING = 2 << 20
_SECONDS_WITHOUT_COPIES, _SECONDS_WITH_COPIES = 10, 300
_SPARE_MEMORY = 0.2
"""With a smaller part of the host's memory available, a holder ends once no restore needs it."""


class Share(NamedTuple):
    """What one restore needs to inherit its pages."""

    holder: int
    """The holder's socket."""
    size: int
    cgroup_inode: int


@dataclass
class _Holder:
    pack: Path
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
        self, criu: Criu, spec: MachineSpec, index: PackIndex, copy: ExitStack
    ) -> Iterator[Share | None]:
        """For one restore. `copy` closes when the restored container ends."""
        key, files = spec.sharing_key, spec.memory
        if key is None or not criu.has_patches or index.area_bytes < _WORTH_SHARING:
            yield None
            return
        # A damaged file is replaced under its name. The restore reports a missing one.
        present = (files[name] for name in index.large.keys() & files.keys())
        identity = key, index.id, frozenset(at.stat().st_ino for at in present if at.exists())
        with self._lock:
            holder = self._holders.setdefault(identity, _Holder(files[PACK]))
            holder.restores += 1
            holder.copies += 1
        copy.callback(self._forget_copy, holder)
        try:
            with holder.starting:
                if not (holder.link and holder.is_alive()):
                    holder.link = self._start(criu, holder.cleanup, files, index)
                link = holder.link.dup()
            with link:
                inode = os.stat(self._cgroup.memory_folder).st_ino
                yield Share(link.fileno(), index.area_bytes, inode)
        finally:
            with self._lock:
                holder.restores -= 1
                holder.used_at = time.monotonic()

    def _forget_copy(self, holder: _Holder) -> None:
        with self._lock:
            holder.copies -= 1

    def _start(
        self, criu: Criu, cleanup: ExitStack, files: Mapping[str, Path], index: PackIndex
    ) -> socket.socket:
        """Returns at once. The holder answers restores when it has read its pages."""
        cleanup.close()
        folder = Path(tempfile.mkdtemp(prefix="holder-", dir=self._scratch))
        cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
        (folder / TABLE).write_bytes(table := read_member(files, index, TABLE))
        for name in AreaTable(table).used():
            if name in index.members:
                (folder / name).write_bytes(read_member(files, index, name))
            elif name in files:
                (folder / name).symlink_to(files[name])
        self._cgroup.create(favoured=True)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, ExitStack() as on_failure, open(os.memfd_create("log"), "rb") as log:
            on_failure.enter_context(ours)
            command = self._launcher.to_hold(criu.program, self._cgroup, folder)
            run_launcher(command, stdin=theirs.fileno(), stderr=log.fileno())
            cleanup.push(on_failure.pop_all())
        return ours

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
            with self._lock, suppress(KeyError):
                if not self._holders[key].restores:
                    self._holders.pop(key).cleanup.close()
