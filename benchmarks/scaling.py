"""Time and the server's peak memory, for a job of the usual size and one of ten times that."""

import gzip
import secrets
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import httpx

from aenv_core.catalog.sqlite import CATALOG_FILE
from benchmarks.bench import POOL_OFF, Bench, expect, milliseconds, wait_until
from benchmarks.clients import TEMPLATE, Created
from benchmarks.host import reset_peak, resident_mib
from benchmarks.report import Row
from tests.support import oci
from tests.support.envd import STREAM, frame

_FACTOR = 10
# Sorting, and caches that a larger job outgrows, may add a little.
_TARGET = 15
_MIB = 1 << 20
_RUNS = 10
_COPY_RECORDS = """
WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < :count)
INSERT INTO {table} SELECT {columns} FROM {table}, copies WHERE {key} = :id
"""

Action = Callable[[], object]


class _Jobs:
    """A job's method prepares it at a size, and gives what is to be timed."""

    def __init__(self, bench: Bench, http: httpx.Client) -> None:
        self._bench = bench
        self._http = http

    def _call(self, method: str, path: str, **options: Any) -> Any:
        reply = self._http.request(method, path, **options)
        if not reply.is_success:
            raise RuntimeError(f"{method} {path}: {reply.status_code} {reply.text}")
        return reply.json() if reply.content else None

    def _create(self, **fields: object) -> Created:
        body = {"templateID": TEMPLATE, "timeout": 3600, **fields}
        reply = self._call("POST", "/v2/sandboxes", json=body)
        return Created(reply["sandboxID"], reply["envdAccessToken"], reply["startedBy"])

    def _envd(self) -> dict[str, str]:
        sandbox = self._create(metadata={"job": "scaling"})
        return {"E2b-Sandbox-Id": sandbox.id, "X-Access-Token": sandbox.token}

    def _run(self, envd: dict[str, str], script: str) -> None:
        body = frame({"process": {"cmd": "sh", "args": ["-c", script]}})
        tail = b""
        path, headers = "/process.Process/Start", envd | STREAM
        with self._http.stream("POST", path, content=body, headers=headers) as reply:
            for chunk in reply.iter_raw():
                tail = (tail + chunk)[-200:]
        expect(b'"exitCode":0,' in tail, True)

    def _build(self, recipe: dict[str, object], context: bytes = b"", route: str = "/v2") -> None:
        build = self._call("POST", "/v3/templates", json={"name": "scaling"})
        template = f"/templates/{build['templateID']}"
        path = f"{template}/builds/{build['buildID']}"
        if context:
            url = self._call("GET", f"{template}/files/{recipe['filesHash']}")["url"]
            self._call("PUT", url, content=context)
        self._call("POST", route + path, json=recipe)

        def is_ready() -> bool:
            status = self._call("GET", f"{path}/status", params={"limit": 1})
            expect(status.get("reason") if status["status"] == "error" else None, None)
            return bool(status["status"] == "ready")

        wait_until(is_ready, interval=0.05)

    def create(self, size: int) -> Action:
        labels = {f"label-{n}": "x" * 200 for n in range(size)}
        variables = {f"VARIABLE_{n}": "x" * 4000 for n in range(size)}
        return partial(self._create, metadata=labels | {"job": "scaling"}, envVars=variables)

    def output(self, size: int) -> Action:
        return partial(self._run, self._envd(), f"head -c {size}M /dev/zero")

    def file(self, size: int) -> Action:
        headers = self._envd() | {"Content-Type": "application/octet-stream"}

        def there_and_back() -> None:
            blocks = (bytes(_MIB) for _ in range(size))
            self._call("POST", "/files?path=/file", content=blocks, headers=headers)
            with self._http.stream("GET", "/files?path=/file", headers=headers) as reply:
                expect(sum(map(len, reply.iter_raw())), size * _MIB)

        return there_and_back

    def form(self, size: int) -> Action:
        files = [("file", (f"/form/{n}", b"content")) for n in range(size)]
        return partial(self._call, "POST", "/files", files=files, headers=self._envd())

    def listing(self, size: int) -> Action:
        envd, path = self._envd(), "/filesystem.Filesystem/ListDir"
        self._run(envd, f"mkdir /many && cd /many && seq {size} | xargs touch")
        listed = partial(self._call, "POST", path, json={"path": "/many"}, headers=envd)
        return lambda: expect(len(listed()["entries"]), size)

    def context(self, size: int) -> Action:
        recipe: dict[str, object] = {
            "dockerfile": f"FROM {self._image(0)}\nCOPY . /",
            "filesHash": secrets.token_hex(16),
        }
        tar = oci.tar(*_files(size))
        return partial(self._build, recipe, gzip.compress(tar, 1), "/aenv/v1")

    def _image(self, size: int) -> str:
        name = f"scaling-{secrets.token_hex(4)}"
        image = oci.Image([oci.busybox_layer(*_files(size))])
        layout = oci.write_layout(self._bench.folder / name, {None: image.manifest()})
        self._bench.server.aenv("image", "import", str(layout), "--name", name).check_returncode()
        return name

    def layer(self, size: int) -> Action:
        return partial(self._build, {"fromImage": self._image(size)})

    def log(self, size: int) -> Action:
        step = {"type": "RUN", "args": [f"seq {size} # {secrets.token_hex(4)}"]}
        return partial(self._build, {"fromTemplate": TEMPLATE, "steps": [step]})

    def search(self, size: int) -> Action:
        self._keep_records(size)
        query = {"metadata": "run=0", "limit": 100}
        found = partial(self._call, "GET", "/aenv/v1/records", params=query)
        return lambda: expect(len(found()), min(_copies(size) + 1, 100))

    def summary(self, size: int) -> Action:
        self._keep_records(size)
        query = {"metadata": "job=records"}
        tasks = partial(self._call, "GET", "/aenv/v1/records/summary", params=query)
        return lambda: expect([task["sandboxes"] for task in tasks()], [_copies(size) + 1] * _RUNS)

    def _keep_records(self, count: int) -> None:
        """Replace the catalog's records with `count` copies of a few real records."""
        labels = [{"job": "records", "run": str(n), "task": f"task-{n}"} for n in range(_RUNS)]
        self._edit_catalog("DELETE FROM records", [{}])
        originals = [self._create(metadata=each).id for each in labels]
        self._call("POST", "/aenv/v1/runs/kill", json={"metadata": {"job": "records"}})
        copies = [{"id": each, "count": _copies(count)} for each in originals]
        for table, key, rest in (
            ("records", "id", "owner, ended_at - n, task, fault, problems, content"),
            ("record_labels", "record_id", "digest"),
        ):
            columns = f"{key} || n, {rest}"
            self._edit_catalog(_COPY_RECORDS.format(table=table, key=key, columns=columns), copies)

    def _edit_catalog(self, statement: str, rows: list[dict[str, Any]]) -> None:
        with closing(sqlite3.connect(self._bench.server.home / CATALOG_FILE)) as catalog:
            catalog.execute("PRAGMA foreign_keys=ON")
            for row in rows:
                with catalog:
                    catalog.execute(statement, row)

    def clear(self) -> None:
        self._call("POST", "/aenv/v1/runs/kill", json={"metadata": {"job": "scaling"}})


def _copies(records: int) -> int:
    return max(records // _RUNS - 1, 1)


def _files(count: int) -> Iterator[oci.Entry]:
    """Files that are not sorted by name, and whose content no cache has seen."""
    salt = secrets.token_hex(500)
    return (oci.file(f"data/{n % 100}/{n}", salt) for n in range(count))


# Each job with its usual size. `--scale` can only lower that: ten times some sizes is near a limit.
_JOBS: list[tuple[str, int, Callable[[_Jobs, int], Action]]] = [
    ("Create with {} labels and variables", 25, _Jobs.create),
    ("{} MiB of output", 20, _Jobs.output),
    ("Upload and download {} MiB", 50, _Jobs.file),
    ("Upload {} files in one form", 200, _Jobs.form),
    ("List {} files", 10_000, _Jobs.listing),
    ("Build from a context of {} files", 5000, _Jobs.context),
    ("Build from a layer of {} files", 10_000, _Jobs.layer),
    ("Build with {} lines of log", 5000, _Jobs.log),
    ("Search {} records by label", 20_000, _Jobs.search),
    ("Summarize {} records", 20_000, _Jobs.summary),
]


def _sample(bench: Bench, jobs: _Jobs, prepare: Callable[[], Action]) -> tuple[float, float]:
    action = prepare()
    bench.rest()
    reset_peak(bench.server)
    figures = milliseconds(action), resident_mib(bench.server, "VmHWM")
    jobs.clear()
    return figures


def scaling(bench: Bench) -> Iterator[Row]:
    for title, usual, job in _JOBS:
        bench.restart(**POOL_OFF)  # so that no job finds memory that the one before has freed
        size, key = min(usual, bench.count(usual)), {"X-API-Key": bench.server.api_key}
        with httpx.Client(base_url=bench.server.url, headers=key, timeout=1800) as http:
            jobs = _Jobs(bench, http)
            small, large = (
                [_sample(bench, jobs, partial(job, jobs, each)) for _ in range(bench.count(3))]
                for each in (size, size * _FACTOR)
            )
        name, peer = title.format(f"{size * _FACTOR:,}"), f"with {size:,}"
        for index, measure, unit in (0, name, "ms"), (1, "Server's peak memory in that", "MiB"):
            ours, theirs = ([sample[index] for sample in each] for each in (large, small))
            yield Row(measure, ours, peer, theirs, unit, _FACTOR if index else _TARGET)
