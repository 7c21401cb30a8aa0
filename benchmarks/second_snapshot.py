"""A second snapshot of a large heap, of which little has changed, beside the first."""

import shlex
import time
from collections.abc import Iterator

from e2b import Template

from benchmarks.bench import POOL_OFF, Bench, expect
from benchmarks.clients import PlainClient
from benchmarks.report import Row

_TEMPLATE = "benchmark-large"
_PORT = 8000
# The thread notes the longest time for which the program has not run.
_PROGRAM = f"""
import hashlib, mmap, os, random, socketserver, threading, time
from http.server import BaseHTTPRequestHandler
PAGE, PAGES = 4096, 1 << 18
heap, longest = mmap.mmap(-1, PAGE * PAGES, mmap.MAP_PRIVATE), 0
for _ in range(1024):
    heap.write(os.urandom(1 << 20))
def watch():
    global longest
    while True:
        began = time.time()
        time.sleep(0.005)
        longest = max(longest, time.time() - began)
threading.Thread(target=watch, daemon=True).start()
def change():
    for page in random.sample(range(PAGES), PAGES // 100):
        heap[page * PAGE : (page + 1) * PAGE] = os.urandom(PAGE)
def digest():
    return hashlib.sha1(heap).hexdigest()
def stall():
    global longest
    was, longest = longest, 0
    return was * 1000
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\\r\\n\\r\\n" + str(globals()[self.path[1:]]()).encode())
socketserver.TCPServer(("", {_PORT}), Handler).serve_forever()
"""
_START = f"""python3 -c {shlex.quote(_PROGRAM)} > /dev/null 2>&1 &
until curl -fs http://127.0.0.1:{_PORT}/stall; do sleep 0.2; done"""


def _snapshot(bench: Bench, client: PlainClient, made: list[str]) -> tuple[float, float]:
    """How long the snapshot takes, and for how long the sandbox stands still."""
    bench.rest()
    client.get(_PORT, "/stall")
    began = time.perf_counter()
    made.append(client.snapshot())
    taken = (time.perf_counter() - began) * 1000
    time.sleep(0.05)  # until the watching thread has run again
    return taken, float(client.get(_PORT, "/stall"))


def _pair(bench: Bench) -> tuple[float, ...]:
    client, made = PlainClient(bench.server), list[str]()
    client.create(_TEMPLATE)
    client.run(["/bin/sh", "-c", _START])
    first = _snapshot(bench, client, made)
    client.get(_PORT, "/change")
    second = _snapshot(bench, client, made)
    digest = client.get(_PORT, "/digest")
    client.kill()
    client.create(made[-1])
    expect(client.get(_PORT, "/digest"), digest)
    client.kill()
    for each in made:
        client.delete_template(each)
    return *first, *second


def second_snapshot(bench: Bench) -> Iterator[Row]:
    # Neither snapshot waits for its upload, which would only keep the host from coming to rest.
    bench.restart(**POOL_OFF, AENV_SNAPSHOTS__STORE_AFTER_SECONDS="3600")
    bench.build(_TEMPLATE, Template().from_template("base"), memory_mb=2048)
    firsts, first_stalls, seconds, stalls = zip(
        *(_pair(bench) for _ in range(bench.count(5))), strict=True
    )
    measure = "A second snapshot of a 1 GiB heap, after 1% changed"
    yield Row(measure, seconds, "the first", firsts, "ms", 0.2)
    yield Row("Of that, the sandbox stands still", stalls, "in the first", first_stalls, "ms")
