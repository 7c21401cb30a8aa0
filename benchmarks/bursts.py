"""What a trainer meets on default settings: groups of rollouts, each group on another task."""

import random
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from e2b import Template

from benchmarks import host
from benchmarks.bench import Bench, expect
from benchmarks.clients import TEMPLATE, PlainClient
from benchmarks.report import Row

_GROUP = 8
_EPOCHS = 3
# The shell waits on its input, which only runc leaves open, so no side tears down during a burst.
_ARGV = ["/bin/sh", "-c", "echo ok; read line; true"]


@dataclass(frozen=True)
class _Burst:
    ours: Sequence[float]
    hits: int
    theirs: Sequence[float]


def _at_once(bench: Bench, start: Callable[[int], None]) -> Sequence[float]:
    """Start a burst of sandboxes. Each start is timed from the beginning of the burst."""

    def timed(member: int) -> float:
        start(member)
        return (time.perf_counter() - began) * 1000

    bench.rest()  # a group's rollouts would give the pool longer still
    with ThreadPoolExecutor(_GROUP) as threads:
        began = time.perf_counter()
        return list(threads.map(timed, range(_GROUP)))


def _burst(bench: Bench, clients: Sequence[PlainClient], template: str, bundle: Path) -> _Burst:
    def create_and_run(member: int) -> None:
        clients[member].create(template)
        expect(clients[member].run(_ARGV), "ok\n")

    ours = _at_once(bench, create_and_run)
    hits = sum(client.sandbox.started_by == "pool" for client in clients)
    for client in clients:
        client.kill()
    with ExitStack() as containers:

        def run(_: int) -> None:
            output = containers.enter_context(bench.runc.begin(bundle)).stdout
            expect(output and output.readline(), "ok\n")

        return _Burst(ours, hits, _at_once(bench, run))


def _rows(measure: str, done: Sequence[_Burst]) -> Iterator[Row]:
    ours = [taken for burst in done for taken in burst.ours]
    theirs = [taken for burst in done for taken in burst.theirs]
    yield Row(f"{measure}: create to first output", ours, "`runc run`", theirs, "ms", 0.5)
    hit_rate = 100 * sum(burst.hits for burst in done) / len(ours)
    yield Row.alone(f"{measure}: the pool's hit rate", [hit_rate], "%")


def bursts(bench: Bench) -> Iterator[Row]:
    bundle = bench.runc.bundle(_ARGV)  # one unpacked root for every task, which favours runc
    templates = [f"benchmark-task-{number}" for number in range(bench.count(50))]
    for name in templates:
        bench.build(name, Template().from_template(TEMPLATE).run_cmd(f"echo {name} > /task"))
    bench.restart()  # so that no disk is still mounted from a template's build
    clients = [PlainClient(bench.server) for _ in range(_GROUP)]
    order, done = random.Random(0), list[_Burst]()
    for epoch in range(1, _EPOCHS + 1):
        order.shuffle(templates)
        done += [_burst(bench, clients, template, bundle) for template in templates]
        host.say(f"epoch {epoch} of {_EPOCHS}")
    measure = f"Bursts of {_GROUP} over {len(templates)} templates"
    yield from _rows(f"{measure}, {_EPOCHS} epochs", done)
    yield from _rows(f"{measure}, after the first epoch", done[len(templates) :])
