"""A server with 100,000 templates, beside one with 100."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx
from e2b import Template

from aenv_core.catalog.sqlite import CATALOG_FILE
from benchmarks.bench import POOL_OFF, Bench, expect, in_turns, milliseconds, wait_until
from benchmarks.clients import PlainClient
from benchmarks.report import Row
from tests.support.server import Server
from tests.support.stored_templates import copy_template

_FEW, _MANY = 100, 100_000
_PAGE = 50
_TARGET = 1.5
_NAME = "many"


class _Catalog:
    """A server whose templates are copies of one real build, with all of its rows."""

    def __init__(self, server: Server, http: httpx.Client, count: int) -> None:
        self._server, self._http, self._client = server, http, PlainClient(server)
        options: dict[str, Any] = server.sdk
        build = Template.build(Template().from_template("base").set_user("root"), _NAME, **options)
        wait_until(lambda: len([*(server.home / "store").glob("manifests/**/*.*")]) >= 2, 0.2)
        server.stop()
        copy_template(server.home / CATALOG_FILE, build.template_id, range(1, count + 1))
        server.start()
        self._numbers = random.Random(0).sample(range(1, count + 1), _FEW)

    def create(self) -> float:
        """Each name is new to the server, so that it is looked up in the catalog."""
        took = milliseconds(partial(self._client.create, f"{_NAME}-{self._numbers.pop()}"))
        self._client.kill()
        return took

    def pages(self) -> float:
        """The mean of the first page, and of the one that its token leads to."""
        query: dict[str, str | int] = {"limit": _PAGE}

        def read() -> None:
            reply = self._http.get("/v2/templates", params=query)
            expect(len(reply.json()), _PAGE)
            query["nextToken"] = reply.headers["x-next-token"]

        return (milliseconds(read) + milliseconds(read)) / 2

    def start(self) -> float:
        self._server.stop()
        return milliseconds(self._server.start)


@contextmanager
def _catalog(bench: Bench, count: int) -> Iterator[_Catalog]:
    with (
        Server(POOL_OFF | {"AENV_BACKENDS__VMM": bench.vmm}) as server,
        httpx.Client(base_url=server.url, headers={"X-API-Key": server.api_key}) as http,
    ):
        yield _Catalog(server, http, count)


def many_templates(bench: Bench) -> Iterator[Row]:
    count = max(min(bench.count(_MANY), _MANY), _FEW)
    with _catalog(bench, count) as many, _catalog(bench, _FEW) as few:
        for measure, sample, samples, target in (
            ("A create by name", _Catalog.create, min(bench.count(50), _FEW - 1), _TARGET),
            ("A page of the listing", _Catalog.pages, bench.count(100), _TARGET),
            ("The server's start", _Catalog.start, bench.count(3), None),
        ):
            bench.rest()
            ours, theirs = in_turns(samples, partial(sample, many), partial(sample, few))
            title = f"{measure}, with {count:,} templates"
            yield Row(title, ours, f"with {_FEW}", theirs, "ms", target)
