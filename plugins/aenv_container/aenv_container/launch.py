"""Runs the launcher, which becomes a sandbox, or the CRIU that saves or restores one."""

import fcntl
import os
import platform
import re
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from aenv_container.seccomp import SYSINFO_FILTER
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_fd
from aenv_core.host.programs import run_in_new_session
from aenv_core.model.errors import AenvError, CorruptDataError
from aenv_core.model.machine import HOSTNAME, BlankSpec, MachineSpec

AGENT_SOCKET = "aenv-agent"

# Each sandbox has host ids of its own for its first 65,536, since the kernel rations pipes and the
# like by user. Larger ids, which only turn up as owners in archives, share one range.
_OWN_IDS = 1 << 16
_OWN_BASE = 0x4000_0000
# The own ranges of 16,384 slots reach up to the shared range. Those of 4,096 more lie above the
# ids that /etc/subuid gets by default, and end where Firecracker's begin.
_SLOTS_FROM_OWN_BASE = 16384
_FURTHER_BASE = 0x2F00_0000
_SHARED_BASE = 0x8000_0000
_SHARED_IDS = 0x7FFE_0000

# A crash of the host loses the disk anyway, so it is never flushed. Its inode tables stay holes.
PRIVATE_FLAGS = ("nobarrier", "noinit_itable", "noauto_da_alloc", "no_prefetch_block_bitmaps")
_VISIBLE_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "pids")
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
# The files in which the sizer (launcher/sizer.c) tells a guest its size, by their paths there.
# `possible` stays the host's: programs size tables by it, which they index by host core number.
_SIZE_FILES = {
    "/proc/meminfo": "meminfo",
    "/proc/cpuinfo": "cpuinfo",
    "/proc/stat": "stat",
    "/sys/devices/system/cpu/online": "cores",
    "/sys/devices/system/cpu/present": "cores",
}
_SIZERS = "sizers"
_FREE_FD = 5
"""The launcher puts descriptors of its own below this number."""
_BAD_DISK = re.compile(r"mount the \w+ disk: (Invalid argument|Bad message|No error information)")


def launcher_path() -> Path:
    return Path(__file__).parent / "bin" / f"aenv-launcher-{platform.machine()}"


def id_map(spec: MachineSpec | BlankSpec) -> list[tuple[int, int, int]]:
    """Each range's first id in the guest and on the host, and its length."""
    is_further, place = divmod(spec.network.index, _SLOTS_FROM_OWN_BASE)
    root = (_FURTHER_BASE if is_further else _OWN_BASE) + place * _OWN_IDS
    return [(0, root, _OWN_IDS), (_OWN_IDS, _SHARED_BASE, _SHARED_IDS)]


def _cgroup_folders(cgroup: Cgroup) -> dict[str, str]:
    """The folders that a guest sees under /sys/fs/cgroup."""
    if cgroup.v1:
        return {name: cgroup.v1[name] for name in _VISIBLE_CONTROLLERS}
    return {"": str(cgroup.v2)}


def host_mounts(cgroup: Cgroup) -> dict[str, str]:
    """The sources of a guest's bind mounts from the host, by their mount points."""
    views = {
        str(Path("/sys/fs/cgroup", name)): path for name, path in _cgroup_folders(cgroup).items()
    }
    sizes = {place: f"/tmp/size/{name}" for place, name in _SIZE_FILES.items()}  # as CRIU sees them
    return {device: device for device in _DEVICES} | views | sizes


def _join_options(cgroup: Cgroup, prefix: str = "") -> list[str]:
    joins = [f"{prefix}join={file}" for file in cgroup.v1_join_files]
    return [*joins, f"{prefix}cgroup2={cgroup.v2}"] if cgroup.v2 else joins


def _sizers_cgroup(guest: Cgroup) -> Cgroup:
    """The cgroup of all sizers, in which none is frozen, saved or killed along with its guest."""
    sizers = guest.parent().child(_SIZERS)
    if not sizers.exists():
        sizers.create(favoured=True)  # guests wait for the sizers' answers
    return sizers


class Launcher:
    """Builds the launcher's command lines. launcher/launcher.h describes that program."""

    def __init__(
        self, folder: Path, agent: Path, seccomp_filter: bytes, savers: Cgroup, *, merge: bool
    ) -> None:
        """Dumps run in `savers`. With `merge`, the kernel may merge guests' equal pages."""
        stage, filter_path = folder / "stage", folder / "seccomp.bpf"
        stage.mkdir(parents=True, exist_ok=True)
        sysinfo_path = folder / "sysinfo.bpf"
        for path, content in ((filter_path, seccomp_filter), (sysinfo_path, SYSINFO_FILTER)):
            if not path.exists() or path.read_bytes() != content:  # other workers may be reading it
                path.write_bytes(content)
        self._savers = savers
        self._merging = ["merge_memory="] if merge else []
        self._program = [
            str(launcher_path()),
            f"stage={stage}",
            f"private_options={','.join(PRIVATE_FLAGS)}",
        ]
        self._for_guests = [
            f"agent={agent}",
            f"filter={filter_path}",
            f"sysinfo_filter={sysinfo_path}",
            *(f"size_file={name}:{place}" for place, name in _SIZE_FILES.items()),
            f"socket={AGENT_SOCKET}",
            f"hostname={HOSTNAME}",
            *self._merging,
        ]

    def to_boot(
        self, spec: MachineSpec | BlankSpec, cgroup: Cgroup, devices: Mapping[str, Path]
    ) -> list[str]:
        """A restore starts with these arguments too."""
        ranges = id_map(spec)
        return [
            *self._program,
            *self._for_guests,
            *_join_options(cgroup),
            *_join_options(_sizers_cgroup(cgroup), "sizer_"),
            f"root_id={ranges[0][1]}",
            "id_map=" + "\n".join(" ".join(map(str, numbers)) for numbers in ranges),
            f"shm_options=mode=1777,size={spec.resources.memory_mb // 2}m",
            *(f"{name}={device}" for name, device in devices.items()),
            *(f"device={device}" for device in _DEVICES),
            *(f"view={name}:{folder}" for name, folder in _cgroup_folders(cgroup).items()),
        ]

    def to_change_guest(self) -> list[str]:
        return [*self._program, "change_guest="]

    def to_hold(self, criu: Path, cgroup: Cgroup, images: Path) -> list[str]:
        own = "start_holder=", f"criu={criu}", f"criu_variable=AENV_HOLD={images}"
        return [*self._program, *self._merging, *_join_options(cgroup), *own]

    def to_dump(self, images: Path) -> list[str]:
        return [*self._program, *_join_options(self._savers), f"images={images}"]


def run_launcher(
    arguments: Sequence[str],
    stdin: int = subprocess.DEVNULL,
    stderr: int = subprocess.PIPE,
    descriptors: Mapping[str, int] | None = None,
) -> int:
    """Blocks until the agent or CRIU has started, and returns its pid.

    The launcher inherits `descriptors`, and finds their numbers in the options of those names.
    """
    with ExitStack() as stack:
        given = {
            name: stack.enter_context(closing_fd(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FREE_FD)))
            for name, fd in (descriptors or {}).items()
        }
        command = [*arguments, *(f"{name}={fd}" for name, fd in given.items())]
        result = run_in_new_session(
            command, stdin=stdin, stderr=stderr, env={}, pass_fds=list(given.values())
        )
    if result.returncode or result.stderr:
        words = result.stderr if stderr == subprocess.PIPE else os.pread(stderr, 4096, 0)
        raise _failure(words or f"status {result.returncode}".encode())
    return int(result.stdout)


def give_disks(waiting: socket.socket, devices: Mapping[str, Path], volumes: Sequence[str]) -> None:
    """Blocks until the launcher that waits beside a blank has mounted these. Closes the socket."""
    with waiting:
        disks = (f"{name}={device}" for name, device in devices.items())
        waiting.sendall("\n".join([*disks, *volumes]).encode())
        if (answer := waiting.recv(4096)) != b"ok":
            raise _failure(answer + waiting.recv(4096, socket.MSG_WAITALL) or b"it has ended")


def _failure(words: bytes) -> AenvError:
    cause = words.decode(errors="replace").partition("\n")[0]
    kind = CorruptDataError if _BAD_DISK.match(cause) else AenvError
    return kind(f"the sandbox's launcher failed: {cause}")
