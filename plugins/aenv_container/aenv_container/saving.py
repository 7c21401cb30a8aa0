"""Saves containers, and cleans up after the saves that a dead server began. All calls block."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from aenv_container.criu.dump import DumpTarget, dump
from aenv_container.criu.worker import Criu
from aenv_container.launch import Launcher
from aenv_container.memory_limits import HEADROOM, lower_limit
from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import AenvError

_ORPHAN_SECONDS = 600


class ContainerSaver:
    def __init__(
        self, criu: Criu | None, launcher: Launcher, savers: Cgroup, markers: Path
    ) -> None:
        """`markers` holds a file for each dump under way, named ID.MEMORY_LIMIT."""
        self._criu = criu
        self._launcher = launcher
        self._savers = savers
        self._markers = markers
        savers.create()
        markers.mkdir(exist_ok=True)

    def save(self, name: str, pid: int, cgroup: Cgroup, target: DumpTarget) -> dict[str, str]:
        if not self._criu:
            raise AenvError("this node cannot save memory: run `aenv doctor`")
        limit = cgroup.memory_limit()
        marker = self._markers / f"{name}.{limit}"
        self._savers.create(favoured=True)  # the guest is frozen meanwhile
        marker.touch()
        try:
            cgroup.limit_memory(limit + HEADROOM)
            return dump(self._criu, self._launcher, pid, cgroup, target, limit)
        finally:
            is_whole = _end_save(cgroup, limit)
            marker.unlink()
            if not is_whole:
                raise AenvError("CRIU died in the middle of a save, and the sandbox with it")

    def recover(
        self,
        cgroup_of: Callable[[str], Cgroup],
        is_own: Callable[[str], bool],
        other_savers: Sequence[Cgroup],
    ) -> None:
        """Waits for the dumps of a dead server: CRIU undoes a dump once its server has gone."""
        deadline = time.monotonic() + _ORPHAN_SECONDS
        for savers in (self._savers, *other_savers):
            while savers.processes():
                if time.monotonic() > deadline:
                    savers.kill()
                time.sleep(0.01)
        for marker in [each for each in self._markers.iterdir() if is_own(each.stem)]:
            with suppress(FileNotFoundError):
                _end_save(cgroup_of(marker.stem), int(marker.suffix[1:]))
            marker.unlink()


def _end_save(cgroup: Cgroup, limit: int) -> bool:
    """Put the guest's memory limit back, or kill a damaged guest. Returns whether it is whole.

    CRIU thaws a guest to work on it, and freezes it again after putting everything back. So a
    thawed guest still has CRIU's registers and code in it, and must not run.
    """
    if cgroup.is_thawed():
        cgroup.remove()
        return False
    cgroup.freeze()
    lower_limit(cgroup, limit)
    return True
