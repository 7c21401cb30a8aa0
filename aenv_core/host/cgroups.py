"""Control groups on v1, v2 and hybrid hosts, behind one interface. All calls block briefly."""

import errno
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from aenv_core.host.files import read_kernel_file, write_kernel_file
from aenv_core.host.mounts import current_mounts
from aenv_core.model.errors import SetupError
from aenv_core.model.machine import Usage

_CONTROLLERS = ("cpu", "cpuset", "memory", "pids")
# systemd's hierarchies limit nothing, but it stops a service by them.
_V1_HIERARCHIES = (*_CONTROLLERS, "cpuacct", "freezer", "name=systemd")
_HOME_PREFIX = "aenv-"
_CPU_PERIOD_US = 100_000
_REMOVE_SECONDS = 30
_FREEZE_SECONDS = 60


@dataclass(frozen=True)
class Hierarchies:
    v1: Mapping[str, str]
    """Mount points by controller. Empty on a v2 host."""
    v2: str | None


@functools.cache
def hierarchies() -> Hierarchies:
    """Raises SetupError if a controller is missing."""
    v1: dict[str, str] = {}
    v2 = None
    for mount in current_mounts():
        if mount.filesystem == "cgroup2":
            v2 = v2 or str(mount.point)
        elif mount.filesystem == "cgroup":
            for name in set(mount.options).intersection(_V1_HIERARCHIES):
                v1.setdefault(name, str(mount.point))
    if "memory" in v1:
        missing = {*_CONTROLLERS, "cpuacct", *([] if v2 else ["freezer"])} - v1.keys()
    else:
        v1 = {}
        missing = set(_CONTROLLERS) - set(_read(f"{v2}/cgroup.controllers").split() if v2 else ())
    if missing:
        raise SetupError(
            f"the cgroup controllers {', '.join(sorted(missing))} are missing: "
            "enable them in the kernel and mount them under /sys/fs/cgroup"
        )
    return Hierarchies(v1, v2)


def can_measure_cpu_wait() -> bool:
    """Raises as `hierarchies` does."""
    try:
        return bool(hierarchies().v2) and "full" in _read("/proc/pressure/cpu")
    except OSError:  # the kernel has no PSI, or has it switched off
        return False


def _perhaps_removed(error: OSError) -> OSError:
    """An open file of a group that has just been removed gives ENODEV."""
    if error.errno == errno.ENODEV:
        return FileNotFoundError(errno.ENOENT, "the cgroup has been removed")
    return error


def _read(path: str) -> str:
    try:
        return read_kernel_file(path).decode()
    except OSError as error:
        raise _perhaps_removed(error) from None


def _write(path: str, value: object) -> None:
    try:
        write_kernel_file(path, value)
    except OSError as error:
        raise _perhaps_removed(error) from None


def _field(path: str, name: str) -> int:
    words = _read(path).split()
    return int(words[words.index(name) + 1])


def _pids(path: str) -> list[int]:
    """Processes outside our pid namespace are listed as 0."""
    return [int(pid) for pid in _read(path).split() if pid != "0"]


class Cgroup:
    """A group, as its folders of the same name in every hierarchy."""

    def __init__(self, name: str) -> None:
        self.name = name
        found = hierarchies()
        self.v1 = {controller: f"{point}/{name}" for controller, point in found.v1.items()}
        self.v2 = found.v2 and f"{found.v2}/{name}"
        self._v1_folders = sorted(set(self.v1.values()))
        self._folders = [*self._v1_folders, *filter(None, [self.v2])]
        self.freezer = self.v2 or self.v1["freezer"]
        """The folder that freezes the group. v2 is surer, and lets frozen processes be killed."""
        self.memory_folder = self.v1.get("memory") or str(self.v2)

    @classmethod
    def of_home(cls, instance: str) -> "Cgroup":
        """A home's group. It is at the top, so that it lies outside the server's own group."""
        return cls(_HOME_PREFIX + instance)

    @classmethod
    def of_all_homes(cls) -> list["Cgroup"]:
        found = hierarchies()
        names = os.listdir(found.v1.get("pids", found.v2))
        return [cls(name) for name in names if name.startswith(_HOME_PREFIX)]

    def parent(self) -> "Cgroup":
        return Cgroup(self.name.rpartition("/")[0])

    def child(self, name: str) -> "Cgroup":
        return Cgroup(f"{self.name}/{name}")

    def children(self) -> set[str]:
        return {name for folder in self._folders for name in next(os.walk(folder), ("", []))[1]}

    def exists(self) -> bool:
        return all(os.access(folder, os.F_OK) for folder in self._folders)

    def create(self, *, favoured: bool = False) -> None:
        """Call this before each use of a group that may be empty: on v1, systemd removes those."""
        for folder in self._folders:
            with suppress(FileExistsError):
                try:
                    os.mkdir(folder)
                except FileNotFoundError:
                    self.parent().create_parent()
                    os.mkdir(folder)
                os.chmod(folder, 0o755)  # whatever the umask, a guest may read its own limits
        if favoured:
            self.favour()

    def create_parent(self) -> None:
        """Create a group that holds only other groups, and hand its controllers down."""
        self.create()
        if self.v1:
            # A new v1 cpuset is empty, and no process can join it.
            folder = self.v1["cpuset"]
            for name in ("cpus", "mems"):
                _write(f"{folder}/cpuset.{name}", _read(f"{folder}/../cpuset.effective_{name}"))
            _write(f"{folder}/cgroup.clone_children", 1)
        else:
            enable = " ".join(f"+{name}" for name in _CONTROLLERS)
            for folder in (f"{self.v2}/..", f"{self.v2}"):
                _write(f"{folder}/cgroup.subtree_control", enable)

    @property
    def v1_join_files(self) -> list[str]:
        """A single-threaded process joins the group by writing `0` to each of these files."""
        return [f"{folder}/tasks" for folder in self._v1_folders]

    @property
    def join_files(self) -> list[str]:
        return [*self.v1_join_files, *([f"{self.v2}/cgroup.procs"] if self.v2 else [])]

    def _file(self, name: str) -> str:
        return f"{self.v1.get(name.partition('.')[0], self.v2)}/{name}"

    def limit(self, *, cpus: float, processes: int) -> None:
        self.limit_threads(processes)
        self.limit_cpus(cpus)

    def limit_threads(self, count: int) -> None:
        """Threads beyond the limit live on, but no more can be made."""
        _write(self._file("pids.max"), count)

    def thread_limit(self) -> int | None:
        limit = _read(self._file("pids.max"))
        return None if limit.startswith("max") else int(limit)

    def thread_count(self) -> int:
        """Includes the groups below this group."""
        return int(_read(self._file("pids.current")))

    def limit_cpus(self, cpus: float) -> None:
        quota = round(cpus * _CPU_PERIOD_US)
        if self.v1:
            _write(self._file("cpu.cfs_quota_us"), quota)
        else:
            _write(self._file("cpu.max"), f"{quota} {_CPU_PERIOD_US}")

    def favour(self, is_favoured: bool = True, times: int = 100) -> None:
        """Multiply the group's CPU share, for work that sandboxes must not starve."""
        name, usual = ("cpu.shares", 1024) if self.v1 else ("cpu.weight", 100)
        _write(self._file(name), usual * times if is_favoured else usual)

    def cpu_wait_seconds(self) -> float:
        """How long the group could have run, but others had the CPU. 0 if the kernel lacks PSI."""
        try:
            stalled_us = int(_read(f"{self.v2}/cpu.pressure").rpartition("total=")[2])
            throttled = _field(self._file("cpu.stat"), f"throttled_{'time' if self.v1 else 'usec'}")
        except OSError:
            return 0
        # The last line is `full`, which leaves out waits for the group's own processes.
        return max(stalled_us / 1e6 - throttled / (1e9 if self.v1 else 1e6), 0)

    def has_hit_memory_limit(self) -> bool:
        """If not, any process that was killed for memory was killed for lack of the host's."""
        if not self.v1:
            return _field(self._file("memory.events"), "oom") > 0
        failures = 0
        for name in ("memory.failcnt", "memory.memsw.failcnt"):
            with suppress(FileNotFoundError):  # the kernel does not account for swap
                failures += int(_read(self._file(name)))
        return failures > 0

    def oom_kills(self) -> int:
        return _field(self._file("memory.oom_control" if self.v1 else "memory.events"), "oom_kill")

    def memory_limit(self) -> int:
        limit = _read(self._file("memory.limit_in_bytes" if self.v1 else "memory.max"))
        return sys.maxsize if limit.startswith("max") else int(limit)

    def limit_memory(self, size: int) -> None:
        """Allows no swap. If the group cannot shrink to `size`, v1 raises EBUSY and v2 kills."""
        if self.v1:
            limits = [("memory.limit_in_bytes", size), ("memory.memsw.limit_in_bytes", size)]
            if size > self.memory_limit():  # the first may never exceed the second
                limits.reverse()
        else:
            limits = [("memory.max", size), ("memory.swap.max", 0)]
        for name, value in limits:
            with suppress(FileNotFoundError):  # the kernel does not account for swap
                _write(self._file(name), value)

    def anonymous_bytes(self) -> int:
        """What the group's processes have written to private memory."""
        return _field(self._file("memory.stat"), "rss" if self.v1 else "anon")

    def shared_bytes(self) -> int:
        """What the group has in tmpfs files and shared memory."""
        return _field(self._file("memory.stat"), "shmem")

    def memory_bytes(self) -> int:
        return int(_read(self._file("memory.usage_in_bytes" if self.v1 else "memory.current")))

    def cached_bytes(self) -> int:
        """The group's page cache, which the kernel could drop and read again."""
        counts = self.memory_counts()
        return counts["active_file"] + counts["inactive_file"]

    def memory_counts(self) -> dict[str, int]:
        words = _read(self._file("memory.stat")).split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))

    def memory_peak_file(self) -> str:
        """The file that holds the peak of `memory_bytes` since the file was last written."""
        if not self.v1:
            return self._file("memory.peak")
        # Without swap, both files hold the same peak. A guest reads the second, so spare it resets.
        with_swap = self._file("memory.memsw.max_usage_in_bytes")
        return with_swap if os.path.exists(with_swap) else self._file("memory.max_usage_in_bytes")

    def available_cores(self) -> list[int]:
        listed = _read(self._file("cpuset.effective_cpus" if self.v1 else "cpuset.cpus.effective"))
        spans = [span.split("-") for span in listed.strip().split(",")]
        return [core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)]

    def pin(self, cores: Collection[int]) -> None:
        _write(self._file("cpuset.cpus"), ",".join(map(str, cores)))

    def cpu_seconds(self) -> float:
        if self.v1:
            return int(_read(self._file("cpuacct.usage"))) / 1e9
        return _field(self._file("cpu.stat"), "usage_usec") / 1e6

    def usage(self) -> Usage:
        return Usage(self.cpu_seconds(), self.memory_bytes(), self.oom_kills())

    def processes(self) -> list[int]:
        return _pids(f"{self.freezer}/cgroup.procs")

    def threads(self) -> list[int]:
        return _pids(f"{self.freezer}/{'cgroup.threads' if self.v2 else 'tasks'}")

    def is_thawed(self) -> bool:
        """False from the moment that the group is told to freeze."""
        name = "cgroup.freeze" if self.v2 else "freezer.self_freezing"
        return not int(_read(f"{self.freezer}/{name}"))

    def freeze(self) -> None:
        """Returns once nothing in the group runs. Raises TimeoutError, after thawing the group."""
        deadline, pause = time.monotonic() + _FREEZE_SECONDS, 0.00005
        # v1 can miss a process, and tries again each time that it is asked.
        while not self._try_freeze():
            if time.monotonic() > deadline:
                self.thaw()
                raise TimeoutError("a process is stuck in the kernel")
            time.sleep(pause)  # the kernel's notices come at most every 10 ms
            pause = min(pause * 1.5, 0.02)

    def _try_freeze(self) -> bool:
        if self.v2:
            _write(f"{self.v2}/cgroup.freeze", 1)
            return bool(_field(f"{self.v2}/cgroup.events", "frozen"))
        _write(f"{self.freezer}/freezer.state", "FROZEN")
        return _read(f"{self.freezer}/freezer.state").strip() == "FROZEN"

    def thaw(self) -> None:
        if self.v2:
            _write(f"{self.v2}/cgroup.freeze", 0)
        else:
            _write(f"{self.freezer}/freezer.state", "THAWED")

    def kill(self) -> None:
        """Kill the group's processes. Frozen processes die without running again."""
        for folder in self._folders:
            with suppress(FileNotFoundError):
                for pid in _pids(f"{folder}/cgroup.procs"):
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
        if not self.v2:
            with suppress(FileNotFoundError):
                self.thaw()

    def remove(self) -> None:
        """Kill all that is in this group and below it, and remove them. Safe to repeat."""
        deadline = time.monotonic() + _REMOVE_SECONDS
        for folder in self._folders:
            while not self._try_remove(folder):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"the processes in {folder} do not end")
                time.sleep(0.002)

    def remove_children(
        self, prefix: str, keep: Collection[str] = (), is_own: Callable[[str], bool] = bool
    ) -> None:
        """Remove the children whose names have the prefix, and a rest that is own and not kept."""
        for name in self.children():
            rest = name.removeprefix(prefix)
            if name.startswith(prefix) and rest not in keep and is_own(rest):
                self.child(name).remove()

    def _try_remove(self, folder: str) -> bool:
        try:
            os.rmdir(folder)
        except FileNotFoundError:
            pass
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            for name in self.children():
                self.child(name).remove()
            self.kill()
            return False
        return True
