"""Saves containers, and sees to the saves that a dead server began. All calls block."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from aenv_container.criu.dump import dump
from aenv_container.criu.worker import Criu
from aenv_container.launch import Launcher
from aenv_container.memory_limits import HEADROOM, tighten
from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import AenvError

_ORPHAN_SECONDS = 600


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
        self,
        name: str,
        pid: int,
        cgroup: Cgroup,
        folder: Path,
        keep_disk: Callable[[], None],
        rehearse: Callable[[Mapping[str, Path]], None],
    ) -> dict[str, str]:
        if not self._criu:
            raise AenvError("this node cannot save memory: run `aenv doctor`")
        limit = cgroup.memory_limit()
        mark = self._marks / f"{name}.{limit}"
        self._savers.create()
        self._savers.favour()  # its guest is frozen meanwhile
        mark.touch()
        try:
            cgroup.limit_memory(limit + HEADROOM)
            return dump(self._criu, self._launcher, pid, cgroup, folder, keep_disk, rehearse, limit)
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
