"""A create with a read-only toolkit, beside one without."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import repeat

from e2b import Template

from benchmarks.bench import POOL_OFF, Bench, expect, in_turns, milliseconds
from benchmarks.clients import TEMPLATE, PlainClient
from benchmarks.report import Row
from benchmarks.starts import REST_SECONDS

_TOOLKIT, _FOLDER = "toolkit", "/opt/toolkit"
_MIB = 500


def _make_toolkit(bench: Bench, client: PlainClient) -> int:
    """Returns its size in MiB: one file of random bytes for each."""
    count = bench.count(_MIB)
    client.make_volume(_TOOLKIT)
    client.create(volumeMounts=[{"name": _TOOLKIT, "path": _FOLDER}])
    fill = f"for n in $(seq {count}); do head -c 1M /dev/urandom > {_FOLDER}/$n; done"
    client.run(["/bin/sh", "-c", f"{fill}; echo ok > {_FOLDER}/word"])
    client.kill()
    return count


def _samples(client: PlainClient, templates: Sequence[str]) -> Sequence[Sequence[float]]:
    """The sides take the templates in turn. Each sandbox's first command is not timed."""

    names = iter(templates)

    def sample(has_toolkit: bool) -> float:
        mounts = [{"name": _TOOLKIT, "path": _FOLDER, "readOnly": True}] if has_toolkit else []
        time.sleep(REST_SECONDS)
        taken = milliseconds(lambda: client.create(next(names), volumeMounts=mounts))
        read = ["/bin/cat", f"{_FOLDER}/word"] if has_toolkit else ["/bin/echo", "ok"]
        expect(client.run(read), "ok\n")
        client.kill()
        return taken

    return in_turns(len(templates) // 2 - 1, partial(sample, True), partial(sample, False))


def toolkit(bench: Bench) -> Iterator[Row]:
    bench.restart()
    size = _make_toolkit(bench, PlainClient(bench.server))
    same = list(repeat(TEMPLATE, 2 * bench.count(200) + 2))
    # A template's first create finds no machine of its own in the pool, and takes a blank.
    new = [f"toolkit-{number}" for number in range(2 * bench.count(50) + 2)]
    for name in new:
        bench.build(name, Template().from_template(TEMPLATE).run_cmd(f"touch /{name}"))
    for case, templates in {
        "warm pool": same,
        "a new template each": new,
        "pool off": same,
    }.items():
        bench.restart(**(POOL_OFF if case == "pool off" else {}))
        bench.rest()
        ours, theirs = _samples(PlainClient(bench.server), templates)
        measure = f"Create with a read-only toolkit of {size} MiB, {case}"
        yield Row(measure, ours, "Without it", theirs, "ms", 1.3)
