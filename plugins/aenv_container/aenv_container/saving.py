"""Saves containers, and sees to the saves that a dead server began. All calls block."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aenv_container.criu.dump import dump
from aenv_container.criu.worker import Criu
from aenv_container.launch import Launcher
from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import AenvError

# CRIU runs code of its own in each process, and the guest pays for that code's memory.
_HEADROOM = 256 << 20
_SLACK = 8 << 20
_ORPHAN_SECONDS = 600


def restoring_limit(limit: int) -> int:
    """For a moment, a restored process has pages of its own that it then shares with its parent."""
    return 2 * limit + _HEADROOM


def tighten(cgroup: Cgroup, limit: int) -> None:
    """Set its memory limit, or a higher one if that would kill.

    A restore cannot share all pages that processes shared before, so they may need more.
    """
    needed = cgroup.anonymous_bytes() + cgroup.shared_bytes()
    size = limit if needed < limit else needed + _SLACK
    while size < cgroup.memory_limit():
        with suppress(OSError):  # the kernel's own memory does not fit
            cgroup.limit_memory(size)
            return
        size += _SLACK


class Saver:
    def __init__(self, criu: Criu | None, launcher: Launcher, savers: Cgroup, marks: Path) -> None:
        """`marks` holds a file for each dump under way, named by the machine and its limit."""
        self._criu = criu
        self._launcher = launcher
        self._savers = savers
        self._marks = marks
        savers.create()
        marks.mkdir(exist_ok=True)

    def save(
        self, name: str, pid: int, cgroup: Cgroup, folder: Path, keep_disk: Callable[[], None]
    ) -> dict[str, str]:
        if not self._criu:
            raise AenvError("this node cannot save memory: run `aenv doctor`")
        limit = cgroup.memory_limit()
        mark = self._marks / f"{name}.{limit}"
        self._savers.create()
        self._savers.favour()  # its guest is frozen meanwhile
        mark.touch()
        try:
            cgroup.limit_memory(limit + _HEADROOM)
            return dump(self._criu, self._launcher, pid, cgroup, folder, keep_disk)
        finally:
            is_whole = _settle(cgroup, limit)
            mark.unlink()
            if not is_whole:
                raise AenvError("CRIU died in the middle of a save, and the sandbox with it")

    def recover(self, cgroup_of: Callable[[str], Cgroup]) -> None:
        """CRIU undoes its work when it finds that its server has gone."""
        deadline = time.monotonic() + _ORPHAN_SECONDS
        while self._savers.processes():
            if time.monotonic() > deadline:
                self._savers.kill()
            time.sleep(0.01)
        for mark in self._marks.iterdir():
            with suppress(FileNotFoundError):
                _settle(cgroup_of(mark.stem), int(mark.suffix[1:]))
            mark.unlink()


def _settle(cgroup: Cgroup, limit: int) -> bool:
    """Returns whether the guest is whole.

    CRIU thaws it to work on it, and freezes it again once it has put everything back. So a thawed
    one has CRIU's registers and code in it, and must not go on.
    """
    if cgroup.is_thawed():
        cgroup.remove()
        return False
    cgroup.freeze()
    tighten(cgroup, limit)
    return True
