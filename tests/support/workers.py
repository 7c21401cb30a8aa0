"""Finds a server's workers, and reaches the server through a chosen one."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from aenv_core.model.worker import Worker
from tests.support.envd import wait_until
from tests.support.server import Server


def _children(pid: int) -> dict[str, int]:
    names = {}
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        try:
            names[Path(f"/proc/{child}/comm").read_text().strip()] = int(child)
        except OSError:  # it has just ended
            continue
    return names


def supervisor_pid(server: Server) -> int | None:
    return _children(server.pid).get("aenv-supervisor")


def worker_pids(server: Server) -> dict[int, int]:
    """By number. A worker that is being replaced may be missing."""
    supervisor = supervisor_pid(server)
    others = _children(supervisor) if supervisor else {}
    named = {name.removeprefix("aenv-worker-"): pid for name, pid in others.items()}
    return {0: server.pid} | {int(name): pid for name, pid in named.items() if name.isdecimal()}


def kill_worker(server, number):
    """Returns once its replacement has been forked."""
    wait_until(lambda: number in worker_pids(server))
    lost = worker_pids(server)[number]
    os.kill(lost, signal.SIGKILL)
    wait_until(lambda: worker_pids(server).get(number, lost) != lost)


def owner_of(server, sandbox):
    return Worker(count=int(server.settings["AENV_WORKERS"])).owner_of(sandbox.sandbox_id)


@contextmanager
def only(server: Server, number: int) -> Iterator[None]:
    """Meanwhile, that worker accepts every new connection."""
    others = [pid for each, pid in worker_pids(server).items() if each != number]
    for pid in others:
        os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: all(") T " in Path(f"/proc/{pid}/stat").read_text() for pid in others))
        yield
    finally:
        for pid in others:
            os.kill(pid, signal.SIGCONT)


@contextmanager
def through(server, number):
    """An HTTP client whose one connection that worker has."""
    limits = httpx.Limits(max_connections=1, keepalive_expiry=None)
    key = {"x-api-key": server.api_key}
    with httpx.Client(base_url=server.url, headers=key, timeout=120, limits=limits) as http:
        with only(server, number):
            http.get("/health").raise_for_status()
        yield http
