"""Forks a node's other workers, and replaces each one that is lost.

The *supervisor* is a fork of the main worker from before that had any thread, so its own forks are
safe, and need no imports. It dies with the main worker, and the other workers die with it.
Only the main worker obeys SIGTERM and SIGINT. The others stop when they see it stop.
"""

import ctypes
import fcntl
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from aenv_core.host.descriptors import closing_fd
from aenv_core.host.mounts import mount_detached
from aenv_core.host.syscalls import libc
from aenv_core.model.errors import AenvError
from aenv_core.model.worker import Worker
from aenv_core.peers.calls import socket_path
from aenv_core.peers.stages import Stage, Stages

RunWorker = Callable[[Worker, socket.socket], None]
"""Gets the socket on which the other workers call this one, and returns once it has stopped."""

_SET_PARENT_DEATH_SIGNAL, _SET_NAME = 1, 15
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_BACKLOG = 4096
_RETRY_SECONDS = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Crew:
    """What the main worker has of the others."""

    worker: Worker
    listener: socket.socket
    supervisor: int
    """A pidfd. Once the main worker is stopping, the supervisor ends with the last other one."""


@contextmanager
def other_workers(count: int, run: RunWorker, close_own: Callable[[], None]) -> Iterator[Crew]:
    """Call this before any thread starts. `close_own` closes, in the fork, what is the caller's."""
    with ExitStack() as stack:
        memory = stack.enter_context(closing_fd(mount_detached("tmpfs", Path("aenv-workers"))))
        main = Worker(0, count, Path(f"/proc/self/fd/{memory}"))
        # They stay open here, so that a call to a lost worker waits for its replacement.
        listeners = [
            stack.enter_context(
                socket.create_server(socket_path(main, at), family=socket.AF_UNIX, backlog=_BACKLOG)
            )
            for at in range(count)
        ]
        watched, held = (stack.enter_context(closing_fd(each)) for each in os.pipe())
        gc.freeze()  # or each worker's collector would copy the pages of all that is imported

        def run_while_held(worker: Worker, listener: socket.socket) -> None:
            _die_when_closed(watched)
            run(worker, listener)

        def supervise() -> None:
            close_own()
            os.close(held)
            _Supervisor(main, listeners, run_while_held).keep_workers()

        pid = _fork("aenv-supervisor", supervise)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        stack.callback(os.waitpid, pid, 0)
        stack.callback(os.kill, pid, signal.SIGKILL)
        yield Crew(main, listeners[0], stack.enter_context(closing_fd(os.pidfd_open(pid))))


def _die_when_closed(pipe: int) -> None:
    """Has the kernel kill this process as the pipe's writer ends, and so as the home is unlocked.

    The supervisor's death would come later, when another server may be starting.
    """
    own = os.open(f"/proc/self/fd/{pipe}", os.O_RDONLY | os.O_NONBLOCK)
    fcntl.fcntl(own, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(own, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(own, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)


def _fork(name: str, work: Callable[[], None]) -> int:
    """Both processes are left with the stop signals blocked."""
    parent = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    return os.fork() or _run_child(name, parent, work)


def _run_child(name: str, parent: int, work: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        libc().prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL))
        libc().prctl(_SET_NAME, name.encode())
        if os.getppid() == parent:
            work()
            status = 0
    except AenvError as error:
        logger.error("%s has failed: %s", name, error)
    except Exception:
        logger.exception("%s has failed", name)
    finally:
        os._exit(status)  # the callers' clean-ups are the main worker's


class _Supervisor:
    def __init__(self, main: Worker, listeners: Sequence[socket.socket], run: RunWorker) -> None:
        self._main = main
        self._listeners = listeners
        self._run = run
        self._stages = Stages(main)
        self._workers: dict[int, Worker] = {}
        """By pid."""

    def keep_workers(self) -> None:
        """Returns once all have stopped, or as soon as one of the first has failed to start."""
        for number in range(1, self._main.count):
            self._start(replace(self._main, number=number))
        while self._workers:
            pid, status = os.wait()
            if not self._replace(self._workers.pop(pid), status):
                return

    def _start(self, worker: Worker) -> None:
        def work() -> None:
            for number in _STOP_SIGNALS:  # unlike SIG_IGN, a handler does not pass to programs
                signal.signal(number, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            self._run(worker, self._listeners[worker.number])

        self._workers[_fork(f"aenv-worker-{worker.number}", work)] = worker

    def _replace(self, worker: Worker, status: int) -> bool:
        had_started = self._stages.of(worker.number) != Stage.ABSENT
        self._stages.clear(worker.number)
        if self._stages.of(0) >= Stage.STOPPING:
            return True
        if not (had_started or worker.is_replacement):
            return False
        code = os.waitstatus_to_exitcode(status)
        logger.warning("Worker %d has ended with status %d; replacing it", worker.number, code)
        time.sleep(0 if had_started else _RETRY_SECONDS)
        while True:
            with suppress(BlockingIOError):  # the host has no pid or no memory for it now
                self._start(replace(worker, is_replacement=True))
                return True
            time.sleep(_RETRY_SECONDS)
