"""Gives a few machines the CPU ahead of all others, and ahead of the host's other programs.

A machine's weight counts only within its home's cgroup. So that cgroup's weight is raised too, but
only while a favoured machine wants to run: otherwise the other machines would starve the server.
"""

import asyncio
import time
from contextlib import suppress

from aenv_core.host.cgroups import Cgroup

_HOME_TIMES = 20
_ROUND_SECONDS = 0.02
_BUSY_SHARE = 0.5


class FavouredGroups:
    """The favoured machines of one home. Its calls to the kernel are too brief for a thread."""

    def __init__(self) -> None:
        self._wanted: dict[Cgroup, float] = {}
        """By group, the CPU time that it had used or waited for at the last round."""
        self._home: Cgroup | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._at = 0.0
        self._is_raised = False

    def add(self, group: Cgroup) -> None:
        group.favour()
        self._home, self._wanted[group] = group.parent(), _wanted_seconds(group)
        if not self._timer:
            self._plan_round()

    def remove(self, group: Cgroup) -> None:
        if self._wanted.pop(group, None) is not None:
            with suppress(OSError):  # the machine has ended
                group.favour(is_favoured=False)
        if not self._wanted and self._timer:
            self._timer.cancel()
            self._timer = None
            self._raise_home(False)

    def _plan_round(self) -> None:
        self._at = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._round)

    def _round(self) -> None:
        earlier, enough = dict(self._wanted), _BUSY_SHARE * (time.monotonic() - self._at)
        self._wanted = {group: _wanted_seconds(group) for group in earlier}
        self._raise_home(any(self._wanted[each] - earlier[each] > enough for each in earlier))
        self._plan_round()

    def _raise_home(self, is_raised: bool) -> None:
        # Raised in each round, since another worker may have lowered it.
        if self._home and (is_raised or self._is_raised):
            self._is_raised = is_raised
            with suppress(OSError):  # the home has been torn down
                self._home.favour(is_raised, _HOME_TIMES)


def _wanted_seconds(group: Cgroup) -> float:
    with suppress(OSError):
        return group.cpu_seconds() + group.cpu_wait_seconds()
    return 0
