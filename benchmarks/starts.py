"""Starting sandboxes and commands, beside runc."""

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from benchmarks.bench import POOL_OFF, Bench, expect, in_turns, milliseconds
from benchmarks.clients import PlainClient, SdkClient
from benchmarks.report import Row

# Each side runs the same program. The SDK can only run a login shell.
CLIENTS: Sequence[tuple[str, type[PlainClient | SdkClient], list[str]]] = (
    ("HTTP", PlainClient, ["/bin/echo", "ok"]),
    ("SDK", SdkClient, ["/bin/bash", "-l", "-c", "echo ok"]),
)
# Lets the last sample's teardown and the pool's refill end, so that neither slows the peer.
REST_SECONDS = 0.15


def _expect_ok(output: str) -> None:
    expect(output, "ok\n")


def _create_to_output(
    bench: Bench, client: PlainClient | SdkClient, argv: list[str]
) -> Sequence[Sequence[float]]:
    bundle = bench.runc.bundle(argv)

    def create_and_run() -> None:
        client.create()
        _expect_ok(client.run(argv))

    def ours() -> float:
        time.sleep(REST_SECONDS)
        taken = milliseconds(create_and_run)
        client.kill()
        return taken

    def theirs() -> float:
        time.sleep(REST_SECONDS)
        return milliseconds(lambda: _expect_ok(bench.runc.run(bundle)))

    return in_turns(bench.count(200), ours, theirs)


def create(bench: Bench) -> Iterator[Row]:
    for pool, settings, target in (("warm pool", {}, 0.5), ("pool off", POOL_OFF, 1.25)):
        bench.restart(**settings)
        for name, client, argv in CLIENTS:
            ours, theirs = _create_to_output(bench, client(bench.server), argv)
            measure = f"Create to first output, {pool}, {name}"
            yield Row(measure, ours, "`runc run`", theirs, "ms", target if name == "HTTP" else None)


def _short_commands(
    bench: Bench, client: PlainClient | SdkClient, argv: list[str]
) -> Sequence[Sequence[float]]:
    client.create()
    with bench.runc.running() as container:
        samples = in_turns(
            bench.count(300),
            lambda: milliseconds(lambda: _expect_ok(client.run(argv))),
            lambda: milliseconds(lambda: _expect_ok(bench.runc.exec(container, argv))),
        )
    client.kill()
    return samples


def command(bench: Bench) -> Iterator[Row]:
    for name, client, argv in CLIENTS:
        ours, theirs = _short_commands(bench, client(bench.server), argv)
        target = 0.5 if name == "HTTP" else None
        yield Row(f"One short command, {name}", ours, "`runc exec`", theirs, "ms", target)


def _rates(
    bench: Bench, kind: type[PlainClient | SdkClient], argv: list[str], parallel: int
) -> Sequence[Sequence[float]]:
    each = bench.count(300) // parallel or 1
    bundle = bench.runc.bundle(argv)

    def episodes() -> None:
        client = kind(bench.server)
        for _ in range(each):
            bench.require_room()
            client.create()
            _expect_ok(client.run(argv))
            client.kill()

    def containers() -> None:
        for _ in range(each):
            bench.require_room()
            _expect_ok(bench.runc.run(bundle))

    def rate(loop: Callable[[], None]) -> float:
        time.sleep(1)  # the kernel ends namespaces in the background, for both sides
        began = time.perf_counter()
        with ThreadPoolExecutor(parallel) as threads:
            for finished in [threads.submit(loop) for _ in range(parallel)]:
                finished.result()
        bench.wait_for_teardown()
        return each * parallel / (time.perf_counter() - began)

    return in_turns(bench.count(5), lambda: rate(episodes), lambda: rate(containers))


def sustained(bench: Bench) -> Iterator[Row]:
    bench.restart(**POOL_OFF)  # so that each sandbox is made within the time
    for name, client, argv in CLIENTS:
        for parallel in (1, 4):
            ours, theirs = _rates(bench, client, argv, parallel)
            measure = f"Create, run, delete, {parallel} at a time, {name}"
            target = (1 if parallel == 1 else 1.25) if name == "HTTP" else None
            yield Row(measure, ours, "`runc run`", theirs, "/s", target)
