"""One dump or restore by a `criu swrk` process. Field numbers are those of CRIU's rpc.proto."""

import os
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from aenv_container.criu.protobuf import Fields, ProtoMessage, encode
from aenv_container.launch import run_launcher
from aenv_core.host.namespaces import CLONE_NEWNET
from aenv_core.host.processes import wait_for_exit

DUMP, RESTORE, _NOTIFY = 1, 2, 6
PID, LEAVE_RUNNING, ROOT, GHOST_LIMIT, EXTERNAL, FREEZE_CGROUP = 2, 3, 13, 35, 37, 44
PACKET_MARK = 0xC114
"""The mark of the packets that CRIU sends itself."""

_LOG_BYTES = 1 << 20
_OPTIONS: Fields = (
    (1, -1),  # images_dir_fd: none
    (68, "/tmp/images"),  # images_dir, as the launcher mounts it
    (71, True),  # log_to_stderr
    (9, 1),  # log_level: errors
    (12, True),  # notify_scripts
    (5, True),  # tcp_established
    (46, True),  # tcp_skip_in_flight
    (8, True),  # file_locks
    (18, True),  # link_remap
    (20, 1 | 4),  # cpu_cap: record and compare the FPU and the instruction set
    (34, 0),  # manage_cgroups_mode: ignore
    (38, CLONE_NEWNET),  # empty_ns
    (64, 3),  # network_lock: skip
)
SECONDS_PER_THREAD = 0.5
"""To add to a deadline. CRIU takes longer for each thread the more threads there are."""
_BASE_SECONDS, _SLOWEST_BYTES_PER_SECOND = 120, 5 << 20

OnStep = Callable[[str, int], None]
"""Gets the name of CRIU's step, and the guest's pid or 0. CRIU waits meanwhile."""


@dataclass(frozen=True)
class Criu:
    program: Path
    kernel_facts: Path
    """What CRIU has found out about the running kernel. The first run writes it."""
    has_patches: bool


class CriuError(Exception):
    """CRIU failed. The error's text is CRIU's log."""


def seconds_for(size: int) -> float:
    """A time limit for `size` bytes of memory, which only a stuck CRIU reaches."""
    return _BASE_SECONDS + size / _SLOWEST_BYTES_PER_SECOND


def run(
    criu: Criu,
    launcher: Sequence[str],
    descriptors: Mapping[str, int],
    kind: int,
    options: Fields,
    on_step: OnStep,
    seconds: float,
) -> None:
    """Blocks until CRIU has let go of the guest. Raises CriuError, or what `on_step` raised."""
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        log = os.memfd_create("criu-log")
        stack.callback(os.close, log)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        stack.enter_context(ours)
        with theirs:
            arguments = [*launcher, f"criu={criu.program}", f"kernel_facts={criu.kernel_facts}"]
            pid = run_launcher(
                arguments, stdin=theirs.fileno(), stderr=log, descriptors=descriptors
            )
        succeeded = False
        try:
            pidfd = os.pidfd_open(pid)
        except ProcessLookupError:
            raise CriuError(_read(log)) from None
        stack.callback(os.close, pidfd)

        def step(name: str, guest: int) -> None:
            if name in ("pre-dump", "pre-restore") and not criu.kernel_facts.exists():
                criu.kernel_facts.write_bytes(Path(f"/proc/{pid}/root/run/criu.kdat").read_bytes())
            on_step(name, guest)

        try:
            request: Fields = [(1, kind), (2, encode([*_OPTIONS, *options]))]
            succeeded = _exchange(ours, encode(request), step, deadline)
        finally:
            if not succeeded:
                ours.close()  # CRIU then undoes what it has done
                if not wait_for_exit(pidfd, deadline - time.monotonic()):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
                    wait_for_exit(pidfd, deadline + _BASE_SECONDS - time.monotonic())
                    raise TimeoutError(f"CRIU did not finish in {seconds:.0f} seconds")
        if not succeeded:
            raise CriuError(_read(log))
        if kind == RESTORE:
            # CRIU is in the guest's cgroup, where it takes a pid and would fail the next save.
            wait_for_exit(pidfd, deadline - time.monotonic())


def _exchange(link: socket.socket, request: bytes, on_step: OnStep, deadline: float) -> bool:
    while True:
        link.settimeout(max(deadline - time.monotonic(), 0.001))
        reply = ProtoMessage(b"")
        with suppress(ConnectionError, TimeoutError):
            link.send(request)
            reply = ProtoMessage(link.recv(1 << 16))
        if reply.number(1) != _NOTIFY:
            return bool(reply.number(2))
        notice = reply.message(5)
        on_step(notice.string(1).decode(), notice.number(2))
        request = encode([(1, _NOTIFY), (3, True)])


def _read(log: int) -> str:
    return os.pread(log, _LOG_BYTES, 0).decode(errors="replace")
