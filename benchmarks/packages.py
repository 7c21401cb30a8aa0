"""The package cache: a verifier's replay beside a far upstream, and hits beside nginx.

The files are real. They are recorded once from Debian's archive and PyPI, and nginx then serves
them in a world with no route out.
"""

import os
import platform
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from e2b import Sandbox, Template

from aenv_core.network.cache.registries import PYPI_JSON
from benchmarks import nginx_mirror
from benchmarks.bench import Bench, expect, in_turns, milliseconds
from benchmarks.far_link import FAR, far_link
from benchmarks.report import Row
from tests.support.isolated import isolated_client
from tests.support.network import PUBLIC
from tests.support.server import Server
from tests.support.sites import serving_resolver

_TEMPLATE, _UV = "without-curl", "0.9.5"
_WITHOUT_CURL = "dpkg --purge curl libcurl4; rm -rf /var/lib/apt/lists/*"
# uv comes from PyPI, which more hosts reach than its installer's. The program is the same.
_STEPS = {
    "apt-get update": "apt-get update --error-on=any",
    "install curl": "apt-get install -y curl",
    "install uv": "curl -LsSf {wheel} -o /tmp/uv.zip; python3 -m zipfile -e /tmp/uv.zip /tmp/uv; "
    "install /tmp/uv/*.data/scripts/uv* /usr/local/bin",
    "install and run pytest": "echo 'def test(): pass' > test_a.py; "
    "uvx --with pytest==8.4.1 pytest test_a.py",
}
_SMALL_URL, _SMALL_BYTES, _SMALL_REQUESTS = "https://astral.sh/small", 4096, 4000
_HIT_BYTES = 500 << 20
_AT_ONCE = 4


def _uv_wheel() -> str:
    index = httpx.get(
        "https://pypi.org/simple/uv/",
        headers={"accept": PYPI_JSON},
        verify=ssl.create_default_context(),
    )
    start, end = f"uv-{_UV}-py3-none-manylinux", f"{platform.machine()}.whl"
    urls = {each["filename"]: str(each["url"]) for each in index.json()["files"]}
    return next(url for name, url in urls.items() if name.startswith(start) and name.endswith(end))


def _create(server: Server, template: str, mode: str) -> Sandbox:
    options: dict[str, Any] = server.sdk
    return Sandbox.create(template, metadata={"aenv.packages": mode}, **options)


def _run(sandbox: Sandbox, script: str) -> None:
    sandbox.commands.run(f"set -e; {script}", user="root", cwd="/tmp", timeout=600)


def _build(server: Server) -> None:
    options: dict[str, Any] = server.sdk
    recipe = Template().from_template("base").run_cmd(_WITHOUT_CURL, user="root")
    Template.build(recipe, _TEMPLATE, cpu_count=2, memory_mb=2048, **options)


def _record(server: Server, steps: Mapping[str, str], tar: Path) -> None:
    _build(server)
    with _create(server, _TEMPLATE, "record:verifier") as sandbox:
        _run(sandbox, "; ".join(steps.values()))
        _run(sandbox, "apt-get -o Acquire::Languages=en update")  # as the uncached side asks
    server.aenv("recording", "export", "verifier", str(tar), env=server.env).check_returncode()


@dataclass
class _Upstream:
    zone: dict[str, list[str]]
    asked: list[str]
    sent_bytes: Callable[[], int]


def packages(bench: Bench) -> Iterator[Row]:
    bench.remark_on_containers()
    wheel, folder = _uv_wheel(), bench.folder / "packages"
    steps = {name: script.format(wheel=wheel) for name, script in _STEPS.items()}
    folder.mkdir()
    _record(bench.server, steps, tar := folder / "verifier.tar")
    sizes = nginx_mirror.unpack(tar, folder)
    nginx_mirror.add_file(folder, _SMALL_URL, os.urandom(_SMALL_BYTES))
    env = {"AENV_NETWORK__EXTRA_CA_CERTIFICATES": str(nginx_mirror.make_certificates(folder))}

    @contextmanager
    def serving(world: Any, _: Path) -> Iterator[_Upstream]:
        with (
            far_link(world.host, world.outside) as sent_bytes,
            serving_resolver(world) as resolver,
            nginx_mirror.serving(folder, world.outside),
        ):
            yield _Upstream(resolver.zone, resolver.asked, sent_bytes)

    with isolated_client(folder, serving, env) as client:
        server, upstream = client.server, client.sites
        hosts = [each.name for each in (folder / "sites").iterdir()]
        server.aenv("recording", "import", str(tar), env=server.env).check_returncode()
        _build(server)
        upstream.zone |= {host: [FAR] for host in hosts}
        yield from _replays(bench, server, upstream, steps)
        upstream.zone |= {host: [PUBLIC] for host in hosts}
        yield from _hits(bench, server, sizes)


def _replays(
    bench: Bench, server: Server, upstream: _Upstream, steps: Mapping[str, str]
) -> Iterator[Row]:
    times: dict[str, list[list[float]]] = {"replay:verifier": [], "off": []}
    sent = []

    def verifier_ms(mode: str) -> float:
        with _create(server, _TEMPLATE, mode) as sandbox:
            bench.rest()
            earlier, lookups = upstream.sent_bytes(), len(upstream.asked)
            times[mode].append([milliseconds(partial(_run, sandbox, e)) for e in steps.values()])
            if mode != "off":
                sent.append(upstream.sent_bytes() - earlier)
                expect(upstream.asked[lookups:], [])
        return sum(times[mode][-1])

    ours, theirs = in_turns(bench.count(7), *(partial(verifier_ms, mode) for mode in times))
    yield Row("A verifier that installs its tools, replayed", ours, "uncached", theirs, "ms", 0.3)
    for at, name in enumerate(steps):
        replayed, uncached = ([each[at] for each in runs[1:]] for runs in times.values())
        yield Row(f"Of that, {name}", replayed, "uncached", uncached, "ms")
    yield Row.alone("Sent upstream in all those replays", [sum(sent)], "bytes")


def _hits(bench: Bench, server: Server, sizes: Mapping[str, int]) -> Iterator[Row]:
    def rate(sandbox: Sandbox, amount: float) -> float:
        bench.rest()
        curl = f"curl --http1.1 -fsS -Z --parallel-max {_AT_ONCE} --parallel-immediate -K urls"
        return 1000 * amount / milliseconds(partial(_run, sandbox, curl))

    loads = {}
    for scheme in ("http", "https"):
        urls = [url for url in sizes if url.startswith(f"{scheme}:") and "/simple/" not in url]
        rounds = _HIT_BYTES // (size := sum(map(sizes.__getitem__, urls)))
        name = f"Hits, that verifier's {len(urls)} files over {scheme.upper()}"
        loads[name] = urls * rounds, size * rounds / 2**20, "MiB/s"
    name = f"Hits of {_SMALL_BYTES >> 10} KiB over HTTPS"
    loads[name] = [_SMALL_URL] * _SMALL_REQUESTS, _SMALL_REQUESTS, "requests/s"
    with _create(server, "base", "cache") as cached, _create(server, "base", "off") as direct:
        for name, (urls, amount, unit) in loads.items():
            for sandbox in (cached, direct):
                sandbox.files.write("/tmp/urls", "".join(f"url={e}\n-o /dev/null\n" for e in urls))
            sides = (partial(rate, sandbox, amount) for sandbox in (cached, direct))
            ours, theirs = in_turns(bench.count(9), *sides)
            yield Row(name, ours, "nginx", theirs, unit, 0.5)
