"""What a second worker gains, and what no number of workers can share out."""

import fcntl
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from benchmarks import host
from benchmarks.bench import POOL_OFF, Bench, expect, wait_until
from benchmarks.clients import PlainClient
from benchmarks.report import Row
from tests.support import leaks
from tests.support.workers import only, supervisor_pid, worker_pids

_CYCLES, _CLIENTS, _ROUNDS = 400, 8, 4
_CYCLE = "a create, a command and a kill"
_SAMPLE_SECONDS = 0.001


def _cpu_ms(pids: Sequence[int]) -> float:
    """Of all threads, and of the children that have ended."""
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids)
    return sum(sum(map(int, stat[11:15])) for stat in stats) * 1000 / os.sysconf("SC_CLK_TCK")


def _clients(bench: Bench, numbers: Sequence[int]) -> list[PlainClient]:
    """Each has its connection to the worker of that number."""
    clients = [PlainClient(bench.server) for _ in numbers]
    for number, client in zip(numbers, clients, strict=True):
        with only(bench.server, number):
            client.check_health()
    return clients


def _play(bench: Bench, clients: Sequence[PlainClient], cycles: int) -> float:
    """Returns the cycles in a second."""
    each = cycles // len(clients) or 1

    def play(client: PlainClient) -> None:
        for _ in range(each):
            client.create()
            expect(client.run(["echo", "ok"]), "ok\n")
            client.kill()

    bench.require_room()
    began = time.perf_counter()
    with ThreadPoolExecutor(len(clients)) as threads:
        list(threads.map(play, clients))
    bench.wait_for_teardown()
    return each * len(clients) / (time.perf_counter() - began)


@contextmanager
def _watching_lock(path: Path) -> Iterator[list[bool]]:
    """Fills the list with whether the lock was held, at moments that do not depend on that."""
    samples, is_over = list[bool](), threading.Event()

    def watch() -> None:
        with path.open("rb") as file:
            while not is_over.wait(_SAMPLE_SECONDS):
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    fcntl.flock(file, fcntl.LOCK_UN)
                    samples.append(False)
                except BlockingIOError:
                    samples.append(True)

    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        is_over.set()
        thread.join()


def _unshared_work(bench: Bench) -> Iterator[Row]:
    """All cycles go to the second worker, so the main one does only what it does for any other."""
    bench.restart(**POOL_OFF, AENV_WORKERS="2")
    server, cycles = bench.server, bench.count(_CYCLES)
    clients, pids = _clients(bench, [1]), worker_pids(server)
    _play(bench, clients, 10)
    # The main worker stores `base` and our template once, which takes it seconds.
    wait_until(lambda: len(list(server.home.glob("store/manifests/*"))) >= 2)
    bench.rest()
    gate = leaks.home_cgroup(server.home).child("gate").processes()
    once = [pids[0], *filter(None, [supervisor_pid(server)]), *gate]
    before = _cpu_ms(once), _cpu_ms([pids[1]])
    rate = _play(bench, clients, cycles)
    unshared, shared = _cpu_ms(once) - before[0], _cpu_ms([pids[1]]) - before[1]
    yield Row.alone(f"CPU for {_CYCLE}: a worker, with its launchers", [shared / cycles], "ms")
    measure = f"CPU for {_CYCLE}: all processes that a node has only once"
    yield Row.alone(measure, [unshared / cycles], "ms", 2)
    (lock,) = Path(f"/proc/{server.pid}/fd").glob("*/catalog.lock")
    with _watching_lock(lock) as samples:
        rate = _play(bench, clients, cycles)
    held = sum(samples) / len(samples) * 1000 / rate
    yield Row.alone(f"The catalog's lock is held, for {_CYCLE}", [held], "ms")


def _two_to_one(bench: Bench, vmm: str, target: float | None = None) -> Iterator[Row]:
    rates, cores = defaultdict(list), defaultdict(list)
    for count in (1, 2) * bench.count(_ROUNDS):
        bench.restart(**POOL_OFF, AENV_WORKERS=str(count))
        clients = _clients(bench, [number % count for number in range(_CLIENTS)])
        _play(bench, clients, 10 * _CLIENTS)
        with ThreadPoolExecutor(1) as threads:
            playing = threads.submit(_play, bench, clients, bench.count(_CYCLES))
            cores[count].append(host.busy_cores(1))
            rates[count].append(playing.result())
    title = f"{_CLIENTS} at a time on {vmm}, two workers"
    yield Row(f"Create, run, delete, {title}", rates[2], "one worker", rates[1], "/s", target)
    yield Row(f"Cores in use, {title}", cores[2], "one worker", cores[1], "")


def workers(bench: Bench) -> Iterator[Row]:
    yield from _unshared_work(bench)
    yield from _two_to_one(bench, "real sandboxes")
    if bench.vmm != "container":
        return  # a microVM's templates have memory, which the fake cannot restore
    bench.server.command = sys.executable, "-m", "benchmarks.fake_vmm"
    try:
        yield from _two_to_one(bench, "the fake VMM", 1.6)
    finally:
        del bench.server.command
