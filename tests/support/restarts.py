"""Restarts a server under its clients, and reads a command across what cuts its stream."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from connectrpc.errors import ConnectError
from e2b import SandboxException

from tests.support.client import succeeded

# It goes on until told, so that no cut can come too late.
_COUNT = """exec python3 -u -c '
import itertools, os, sys, time
for n in itertools.count():
    print(*range(n * {batch}, (n + 1) * {batch}), sep="\\n")
    print(n, file=sys.stderr)
    time.sleep({pause})
    if os.path.exists("/tmp/enough"):
        break
open("/tmp/last", "w").write(str(n))'"""


@contextmanager
def away(server, how="kill"):
    """`how` is `stop` or `kill`."""
    getattr(server, how)()
    try:
        yield
    finally:
        server.start()


def restart(server, how="kill", seconds=0):
    with away(server, how):
        time.sleep(seconds)


def problems(client, sandbox):
    record = succeeded(client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}"))
    return {problem["kind"] for problem in record["problems"]}


def expect_every_byte(sandbox, cuts, batch=1, pause=0.002):
    """Each of `cuts` breaks the stream of a command that counts, in the midst of its output."""
    out, err, cuts, cutting, unseen = [], [], list(cuts), [], 200 * batch
    handle = sandbox.commands.run(_COUNT.format(batch=batch, pause=pause), True, timeout=0)

    def on_stdout(text):
        nonlocal unseen
        out.append(text)
        unseen -= len(text)
        if unseen <= 0 and cuts and not cutting:
            cutting.append(pool.submit(cuts.pop(0)))

    with ThreadPoolExecutor(1) as pool:
        while cuts:
            with pytest.raises((ConnectError, SandboxException)):
                handle.wait(on_stdout=on_stdout, on_stderr=err.append)
            cutting.pop().result()
            unseen = 200 * batch
            handle = sandbox.commands.connect(handle.pid, timeout=0)
    sandbox.files.write("/tmp/enough", "")
    handle.wait(on_stdout=out.append, on_stderr=err.append)

    rounds = int(sandbox.files.read("/tmp/last")) + 1
    for pieces, count in ((err, rounds), (out, rounds * batch)):
        lines = "".join(pieces).splitlines()
        wrong = [(n, line) for n, line in enumerate(lines) if line != str(n)]
        assert (wrong[:1], len(lines)) == ([], count), (wrong[:1], len(lines), count)
