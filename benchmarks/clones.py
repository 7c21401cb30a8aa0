"""How much memory loaded clones share, once each has changed 5% of its heap."""

import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import host
from benchmarks.bench import POOL_OFF, Bench, expect
from benchmarks.clients import PlainClient
from benchmarks.loaded import LOADED, ask, build_loaded
from benchmarks.report import Row

_STEP = 10
_MERGING_SECONDS = 300
# KSM merges a page only once it has found it unchanged since the scan before.
_IDLE_SCANS = 2
_LEAST_PROGRESS = 1.002


def _ksm(counter: str) -> int:
    return int(Path("/sys/kernel/mm/ksm", counter).read_text())


def _wait_for_merging(limit_seconds: float) -> tuple[float, bool]:
    """The seconds until KSM last made progress, and whether it has finished."""
    began = progressed = time.monotonic()
    merged, scans = _ksm("pages_sharing"), _ksm("full_scans")
    while time.monotonic() < began + limit_seconds:
        time.sleep(0.25)
        if (now := _ksm("pages_sharing")) > merged * _LEAST_PROGRESS:
            merged, scans, progressed = now, _ksm("full_scans"), time.monotonic()
        elif _ksm("full_scans") > scans + _IDLE_SCANS:
            return progressed - began, True
    return limit_seconds, False


def _clones(bench: Bench, count: int, target: float | None, *, merging: bool) -> Iterator[Row]:
    bench.restart(**POOL_OFF, AENV_PLUGINS__CONTAINER__MERGE_MEMORY=str(merging).lower())
    before = bench.settled_available_mib()
    client, states = PlainClient(bench.server), {}
    for number in range(1, count + 1):
        bench.require_room()
        clone = client.create(LOADED)
        expect(clone.started_by, "restore")
        states[clone] = ask(client, "change")
        if number % _STEP == 0:
            host.say(f"{number} clones, with {host.available_mib():.0f} MiB available")
    expect(len(set(states.values())), count)
    measure = f"{count} loaded clones, KSM {'on' if merging else 'off'}"
    if merging:
        seconds, has_settled = _wait_for_merging(max(60, bench.count(_MERGING_SECONDS)))
        outcome = (
            "merging after the last create" if has_settled else "merging had NOT SETTLED after"
        )
        yield Row.alone(f"{measure}: {outcome}", [seconds], "s")
    # With no rest first, since KSM never stops scanning.
    given_up = before - host.settled_available_mib(bench.count(60))
    resident = 0
    for clone, state in states.items():
        expect(ask(client.on(clone)), state)
        resident += int(ask(client, "resident"))
        client.kill()
    bench.wait_for_teardown()
    ours, peer = [resident / 2**20], "what the host gave up"
    yield Row(f"{measure}: resident memory", ours, peer, [given_up], "MiB", target, at_least=True)


def clones(bench: Bench) -> Iterator[Row]:
    build_loaded(bench)
    if bench.vmm == "container":
        yield from _clones(bench, bench.count(10), None, merging=False)
    yield from _clones(bench, bench.count(100), 10, merging=False)


def merged_clones(bench: Bench) -> Iterator[Row]:
    build_loaded(bench)
    yield from _clones(bench, bench.count(100), 10, merging=True)
