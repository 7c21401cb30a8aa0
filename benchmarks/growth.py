"""What a second snapshot adds to the store."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from benchmarks.bench import POOL_OFF, Bench
from benchmarks.clients import PlainClient
from benchmarks.loaded import LOADED, ask, build_loaded
from benchmarks.report import Row


def _allocated(store: Path) -> dict[Path, int]:
    sizes = {}
    for path in store.rglob("*"):
        with suppress(FileNotFoundError):
            sizes[path] = path.stat().st_blocks * 512
    return sizes


def _second_snapshot_mb(bench: Bench) -> float:
    client, store = PlainClient(bench.server), bench.server.home / "store"
    client.create(LOADED)
    first = client.snapshot()
    ask(client, "change")
    bench.rest()
    before = _allocated(store)
    second = client.snapshot()
    # File by file, so that garbage which is collected meanwhile hides nothing.
    added = sum(max(size - before.get(path, 0), 0) for path, size in _allocated(store).items())
    client.kill()
    client.delete_template(first)
    client.delete_template(second)
    return added / 1e6


def growth(bench: Bench) -> Iterator[Row]:
    bench.restart(**POOL_OFF, AENV_SNAPSHOTS__WAIT_FOR="store")
    build_loaded(bench)
    samples = [_second_snapshot_mb(bench) for _ in range(bench.count(5))]
    measure = "Store growth from a second snapshot, after 5 MB of scattered changes"
    yield Row.alone(measure, samples, "MB", 15)
