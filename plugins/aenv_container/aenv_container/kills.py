"""Counts a container's kills for memory: at its own limit, or the host's. Calls block briefly.

The kernel counts both kinds as one. But before each kill at a group's own limit, it reports that
the group is out of memory: an *alarm*. So a kill is the container's own if it has an alarm.
In a copy that shares pages, the sizer may kill at the limit first: see launcher/size_limit.c.
"""

import errno
import os
import struct
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_fd
from aenv_core.host.files import write_kernel_file
from aenv_core.host.syscalls import suppress_errno

_ATTRIBUTE = "trusted.aenv.kills"
"""The cgroup's attribute in which a later server finds the counts."""
_SIZER_ATTRIBUTE = "trusted.aenv.limit_kills"
_COUNTS = struct.Struct("=qqq?")


class Kills(NamedTuple):
    own: int = 0
    host: int = 0
    alarms: int = 0
    """How many alarms are accounted for."""
    last_was_own: bool = False


class KillCounter:
    def __init__(self, cgroup: Cgroup) -> None:
        self._cgroup = cgroup
        self._lock = threading.Lock()
        self._kills = self._load()
        self._counters: list[_AlarmCounter] = []
        with ExitStack() as held:
            if cgroup.v1:
                self._counters = [_AlarmCounter(each, held) for each in (cgroup, cgroup.parent())]
                self._count_missed_kills()
            self._earlier_alarms = self._kills.alarms
            self._held = held.pop_all()

    def close(self) -> None:
        with self._lock:
            self._counters = []
            self._held.close()

    def read(self) -> Kills:
        with self._lock:
            # In this order, so that the alarm of each counted kill is counted too.
            new, alarms = self._new_kills(), self._alarms()
            if new:
                self._add(new, own=min(new, alarms - self._kills.alarms), alarms=alarms)
            else:
                # An alarm need not lead to a kill. Until the next reading, it may still be matched.
                self._add(0, own=0, alarms=self._earlier_alarms)
            self._earlier_alarms = alarms
            return self._kills._replace(own=self._kills.own + self._sizer_kills())

    def _sizer_kills(self) -> int:
        with suppress_errno(errno.ENODATA):
            count = os.getxattr(self._cgroup.memory_folder, _SIZER_ATTRIBUTE)
            return int.from_bytes(count, sys.byteorder)
        return 0

    def _new_kills(self) -> int:
        return self._cgroup.oom_kills() - self._kills.own - self._kills.host

    def _alarms(self) -> int:
        if not self._cgroup.v1:
            words = Path(f"{self._cgroup.v2}/memory.events").read_text().split()
            return int(words[words.index("oom") + 1])
        if not self._counters:
            return self._kills.alarms
        # v1 passes the alarms of a group on to all the groups below it.
        heard, from_above = (counter.count() for counter in self._counters)
        return max(heard - from_above, self._kills.alarms)

    def _count_missed_kills(self) -> None:
        """v1 keeps no count of alarms, so alarms that came while no server ran are lost."""
        new = self._new_kills()
        self._add(new, own=new if new and self._cgroup.has_hit_memory_limit() else 0, alarms=0)

    def _add(self, new: int, *, own: int, alarms: int) -> None:
        earlier = self._kills
        last_was_own = own == new if new else earlier.last_was_own
        self._kills = Kills(earlier.own + own, earlier.host + new - own, alarms, last_was_own)
        if self._kills != earlier:
            os.setxattr(self._cgroup.freezer, _ATTRIBUTE, _COUNTS.pack(*self._kills))

    def _load(self) -> Kills:
        try:
            return Kills(*_COUNTS.unpack(os.getxattr(self._cgroup.freezer, _ATTRIBUTE)))
        except OSError as error:
            if error.errno != errno.ENODATA:
                raise
            return Kills()


class _AlarmCounter:
    """Counts a v1 group's alarms from now on, until `held` is closed."""

    def __init__(self, cgroup: Cgroup, held: ExitStack) -> None:
        self._count = 0
        self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        held.callback(os.close, self._fd)
        folder = cgroup.memory_folder
        with closing_fd(os.open(f"{folder}/memory.oom_control", os.O_RDONLY)) as control:
            write_kernel_file(f"{folder}/cgroup.event_control", f"{self._fd} {control}")

    def count(self) -> int:
        with suppress(BlockingIOError):
            self._count += os.eventfd_read(self._fd)
        return self._count
