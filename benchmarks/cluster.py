"""What a gateway and PostgreSQL add, and how that grows with the cluster."""

import asyncio
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from pydantic import SecretStr
from sqlalchemy import Connection, text

from aenv_core.catalog import api_keys, sandboxes
from aenv_core.catalog.postgres import open_shared_catalog
from aenv_core.model.keys import Limits
from aenv_core.settings.cluster import ClusterSettings
from benchmarks import host, simulated_nodes
from benchmarks.bench import Bench, expect, in_turns, milliseconds, scaled
from benchmarks.clients import PlainClient, SdkClient
from benchmarks.report import Row
from benchmarks.starts import CLIENTS, REST_SECONDS
from tests.support.cluster import Cluster, Gateway, Site, open_site
from tests.support.server import Server

_SPAWN = multiprocessing.get_context("spawn")
_FEW, _MANY = 10, 1000
_LOAD_SECONDS = 5
_LOAD_CLIENTS = 4


def _cpu_milliseconds(pid: int) -> float:
    """The CPU time of the process and its live children."""
    total = 0.0
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # the process has just ended
            total += int((task / "schedstat").read_text().split()[0]) / 1e6
    for other in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(other.read_text().rpartition(")")[2].split()[1]) == pid:
                total += _cpu_milliseconds(int(other.parent.name))
    return total


def _first_output(client: PlainClient | SdkClient, argv: list[str]) -> float:
    def create_and_run() -> None:
        client.create("base")
        expect(client.run(argv), "ok\n")

    time.sleep(REST_SECONDS)
    taken = milliseconds(create_and_run)
    client.kill()
    return taken


def _through_a_gateway(site: Site, count: int) -> Iterator[Row]:
    with Cluster(site, 1, 1, {}) as cluster, Server({"AENV_BACKENDS__VMM": "container"}) as alone:
        (gateway,), (node,) = cluster.gateways, cluster.nodes.values()
        host.wait_for_quiet(120)
        for name, kind, argv in CLIENTS:
            turns = (partial(_first_output, kind(each), argv) for each in (gateway, node, alone))
            ours, direct, single = in_turns(count, *turns)
            measure = f"Create to first output through a gateway, {name}"
            yield Row(measure, ours, "Straight to its node", direct, "ms", 1.5)
            yield Row(measure, ours, "A single server on SQLite", single, "ms")
        pids = {"the gateway": gateway.pid, "PostgreSQL": site.postgres.pid}
        before = {name: _cpu_milliseconds(pid) for name, pid in pids.items()}
        client = PlainClient(gateway)
        for _ in range(count):
            client.create("base")
            client.run(["/bin/true"])
            client.kill()
        for name, pid in pids.items():
            used = (_cpu_milliseconds(pid) - before[name]) / count
            yield Row.alone(f"CPU time of {name} for a create, a command and a kill", [used], "ms")


@contextmanager
def _simulated(site: Site, count: int, scheduler: str) -> Iterator[Gateway]:
    with Cluster(site, 0, 1, {"AENV_BACKENDS__SCHEDULER": scheduler}) as cluster:
        secret = SecretStr(cluster.settings["AENV_CLUSTER__SECRET"])
        settings = ClusterSettings(catalog_url=SecretStr(cluster.catalog_url), secret=secret)
        process = _SPAWN.Process(target=simulated_nodes.simulate, args=(count, settings))
        process.start()
        try:
            cluster.wait_until(lambda: [*cluster.states().values()] == ["ready"] * count)
            yield cluster.gateways[0]
        finally:
            process.kill()
            process.join()


def _rate(gateway: Gateway) -> float:
    def place_for_a_while(client: PlainClient) -> int:
        done = 0
        while time.monotonic() < deadline:
            client.create("base")
            done += 1
        return done

    deadline = time.monotonic() + _LOAD_SECONDS
    with ThreadPoolExecutor(_LOAD_CLIENTS) as threads:
        clients = [PlainClient(gateway) for _ in range(_LOAD_CLIENTS)]
        return sum(threads.map(place_for_a_while, clients)) / _LOAD_SECONDS


def _placements(site: Site, count: int, scheduler: str) -> Iterator[Row]:
    with ExitStack() as stack:
        gateways = [stack.enter_context(_simulated(site, n, scheduler)) for n in (_MANY, _FEW)]
        creates = [partial(PlainClient(gateway).create, "base") for gateway in gateways]
        in_turns(2 * _MANY, *(partial(milliseconds, create) for create in creates))  # connections
        many, few = in_turns(count, *(partial(milliseconds, create) for create in creates))
        measure = f"A placement among {_MANY:,} nodes, `{scheduler}`"
        yield Row(measure, many, f"Among {_FEW}", few, "ms", 2)
        rates = [[_rate(gateway)] for gateway in gateways]
        measure = f"Placements of one gateway among {_MANY:,} nodes, `{scheduler}`"
        yield Row(measure, rates[0], f"Among {_FEW}", rates[1], "creates/s")


async def _limited_keys(url: str, count: int) -> list[Row]:
    """A key with limits has its creates recorded one at a time, so this time bounds its rate."""

    def add(db: Connection, owner: str, times: int = 1) -> None:
        for _ in range(times):
            sandbox = simulated_nodes.sandbox_on("node", owner)
            sandboxes.add(db, sandboxes.SandboxRow(sandbox, "simulated", "machine", 1))

    async def timed(owner: str) -> float:
        began = time.perf_counter()
        await catalog.run(add, owner)
        return (time.perf_counter() - began) * 1000

    rows = []
    async with open_shared_catalog(url, 60) as catalog:
        await catalog.run(simulated_nodes.add_base)
        for running in (100, 10_000):
            await catalog.run(add, owner := f"key-{running}", running)
            await catalog.run(Connection.execute, text("ANALYZE"))
            await catalog.run(api_keys.add, owner, owner, Limits(sandboxes=10**6), False)
            samples = [(await timed(owner), await timed("unlimited")) for _ in range(count)]
            limited, free = zip(*samples, strict=True)
            measure = f"Recording a create, for a key with limits and {running:,} sandboxes"
            rows.append(Row(measure, limited, "With no limits", free, "ms"))
    return rows


def _measure(count: Callable[[int], int]) -> list[Row]:
    os.environ["no_proxy"] = "*"
    with open_site() as site:
        rows = [*_through_a_gateway(site, count(200))]
        for scheduler in ("spread", "binpack"):
            rows += _placements(site, count(3000), scheduler)
        return rows + asyncio.run(_limited_keys(site.postgres.make_database(), count(50)))


def cluster(bench: Bench) -> list[Row]:
    bench.remark_on_containers()
    # A process of its own, since the SDK's threads stay in the network in which they began.
    with ProcessPoolExecutor(1, _SPAWN) as process:
        return process.submit(_measure, partial(scaled, bench.scale)).result()
