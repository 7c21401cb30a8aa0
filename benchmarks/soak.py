"""Thousands of episodes on saturated CPUs: whether any is lost, and whether anything builds up."""

import asyncio
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, suppress

from benchmarks import host
from benchmarks.bench import POOL_OFF, Bench, wait_until
from benchmarks.clients import TEMPLATE
from benchmarks.report import Row
from tests.support import leaks
from tests.support.episodes import Timings, Trainer

_EPISODES, _AT_ONCE = 5000, 200
_RAMP = (10, 100)
_SUMMED = 2_000_000
# Enough to keep the CPUs busy, and little enough for a run to take minutes.
_WORK = (
    f"""awk 'BEGIN {{ for (i = 1; i <= {_SUMMED}; i++) sum += i; printf "%.0f", sum }}'""",
    str(_SUMMED * (_SUMMED + 1) // 2),
)
_STEPS = (_WORK, ("echo kept > note", ""), _WORK, ("cat note", "kept"))
_LATENCIES = {
    "create": "Create",
    "launch": "Start of the environment server, until healthy",
    "handshake": "WebSocket handshake",
    "ping": "Ping",
    "step": "Step",
}
_LOST, _WRONG = "lost", "wrongly scored"
_SAMPLE_SECONDS = 1
_MAX_FAILURES = 100
_QUEUE_EPISODES, _QUEUE_AT_ONCE = 200, 100
_QUEUE_SETTINGS = {True: {}, False: {"AENV_SANDBOXES__CPU_QUEUE_SECONDS": "0"}}
# In this order, a steady drift in the host's speed affects both sides alike.
_QUEUE_TURNS = (True, False, False, True)


class _Run:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self.timings = Timings()
        self.failures = Counter[str]()
        self.memory_mib: list[float] = []
        self.busy_percent: list[float] = []
        self.alive: list[float] = []
        self.cpu_wait_seconds: list[float] = []

    async def play(self, count: int, at_once: int) -> None:
        numbers = iter(range(count))
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch())
            await asyncio.gather(*(self._work(numbers, count) for _ in range(at_once)))
            watching.cancel()

    async def _work(self, numbers: Iterator[int], count: int) -> None:
        server = self._bench.server
        async with aclosing(Trainer(server.url, server.api_key, self.timings)) as trainer:
            for number in numbers:
                if failure := await self._episode(trainer, solves=number % 3 > 0):
                    self.failures[failure] += 1
                if self.failures.total() > _MAX_FAILURES:
                    raise RuntimeError(f"stopped after so many failures: {self.failures}")
                if number % 500 == 499:
                    host.say(f"{number + 1} of {count}, with {self.failures.total()} failures")

    async def _episode(self, trainer: Trainer, solves: bool) -> str | None:
        try:
            reward, record = await trainer.episode(TEMPLATE, "soak", solves=solves, steps=_STEPS)
        except Exception as error:
            host.say(f"lost: {error!r} {getattr(error, '__notes__', '')}")
            return _LOST
        if (record["ending"], record["fault"]) != ("killed", "none"):
            host.say(f"lost: {record}")
            return _LOST
        self.cpu_wait_seconds.append(record["cpuWaitSeconds"])
        return None if reward == solves else _WRONG

    async def _watch(self) -> None:
        server = self._bench.server
        while True:
            busy = await asyncio.to_thread(host.busy_cores, _SAMPLE_SECONDS)
            self.busy_percent.append(100 * busy / (os.cpu_count() or 1))
            self.memory_mib.append(host.resident_mib(server, "VmRSS"))
            self.alive.append(len(os.listdir(server.home / "volume/private")))
            self._bench.require_room()


def _volume_mib(bench: Bench) -> float:
    """The volume's used space. Without a file system of its own, that includes the catalog."""
    os.sync()
    return shutil.disk_usage(bench.server.home / "volume").used / (1 << 20)


def _at_rest(bench: Bench, baseline: dict[str, int]) -> tuple[dict[str, int], float]:
    """What the idle server holds. It is not restarted, since that would sweep its leaks away."""
    home = bench.server.home

    def is_back() -> bool:
        held = leaks.holdings(home)
        return all(held[name] <= count for name, count in baseline.items())

    # A quiet host is not enough: a surplus address refuses connections for a while before it goes.
    with suppress(TimeoutError):  # the counts then show it
        wait_until(is_back, interval=0.5)
    bench.rest()
    return leaks.holdings(home), _volume_mib(bench)


def soak(bench: Bench) -> Iterator[Row]:
    count, at_once = bench.count(_EPISODES), min(bench.count(_AT_ONCE), 1000)
    bench.restart(**POOL_OFF)
    home = bench.server.home
    wait_until(lambda: len(list(home.glob("store/manifests/*"))) >= 2)  # `base` and ours
    held_before, volume_before = _at_rest(bench, {"disks": 0})
    # The default pool, but one that empties soon after the last create.
    bench.restart(AENV_POOL__IDLE_SECONDS="10")
    for step in (step for step in _RAMP if step < at_once):
        asyncio.run((trial := _Run(bench)).play(step, step))
        if trial.failures:
            raise RuntimeError(f"{step} episodes at once already fail: {trial.failures}")

    run, began = _Run(bench), time.monotonic()
    asyncio.run(run.play(count, at_once))
    rate = count / (time.monotonic() - began)
    held_after, volume_after = _at_rest(bench, held_before)

    title = f"{count:,} episodes, {at_once} at a time"
    yield Row.alone(title, [rate], "/s")
    for failure in (_LOST, _WRONG):
        yield Row.alone(f"Episodes {failure}", [run.failures[failure]], f"of {count:,}")
    yield Row("Sandboxes alive", run.alive, "", (), "", at_least=True)
    yield Row("CPUs in use", run.busy_percent, "", (), "%", 95, at_least=True)
    for name, measure in _LATENCIES.items():
        yield Row.alone(measure, run.timings.milliseconds[name], "ms")
    for name in ("handshake", "ping"):
        yield Row.alone(f"The slowest {name}", [max(run.timings.milliseconds[name])], "ms")
    fifth = max(len(run.memory_mib) // 5, 1)
    early, late = run.memory_mib[fifth : 2 * fifth] or run.memory_mib, run.memory_mib[-fifth:]
    yield Row("Server's memory in the last fifth", late, "in the second", early, "MiB", 1.1)
    for name, before in held_before.items():
        yield Row.alone(f"Left over: {name}", [held_after[name] - before], "")
    yield Row.alone("Left over: space on the volume", [volume_after - volume_before], "MiB")
    yield Row.alone("Spare addresses, of which 64 may be kept", [len(leaks.links(home))], "")
    grown = {name: now for name, now in held_after.items() if now > held_before[name]}
    if run.failures or grown:
        raise RuntimeError(f"the soak failed: {dict(run.failures)}, and left {grown}")


def cpu_queue(bench: Bench) -> Iterator[Row]:
    """Short soaks, with admission's queue for the CPU on and off."""
    # With fewer at once, the host would never be busy enough for the queue to act.
    at_once = min(max(bench.count(_QUEUE_AT_ONCE), 16 * (os.cpu_count() or 1)), 1000)
    count = max(bench.count(_QUEUE_EPISODES), at_once)
    runs = {is_on: _Run(bench) for is_on in _QUEUE_SETTINGS}
    rates: dict[bool, list[float]] = {is_on: [] for is_on in _QUEUE_SETTINGS}
    asyncio.run(_Run(bench).play(_RAMP[0], _RAMP[0]))  # warms the caches
    for is_on in _QUEUE_TURNS:
        bench.restart(**_QUEUE_SETTINGS[is_on])
        bench.rest()
        began = time.monotonic()
        asyncio.run(runs[is_on].play(count, at_once))
        rates[is_on].append(count / (time.monotonic() - began))
        if failures := runs[is_on].failures:
            raise RuntimeError(f"episodes failed: {dict(failures)}")

    on, off, peer = runs[True], runs[False], "queue off"
    title = f"{count:,} episodes, {at_once} at a time, with the CPU queue"
    yield Row(title, rates[True], peer, rates[False], "/s", 0.95)
    yield Row("An episode's wait for the CPU", on.cpu_wait_seconds, peer, off.cpu_wait_seconds, "s")
    for name in ("create", "step"):
        ours, theirs = on.timings.milliseconds[name], off.timings.milliseconds[name]
        yield Row(f"{_LATENCIES[name]}, with the CPU queue", ours, peer, theirs, "ms")
