"""The code interpreter's first result, beside a Jupyter kernel that starts on the host."""

import subprocess
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from e2b_code_interpreter import Sandbox
from jupyter_client.manager import KernelManager

from benchmarks.bench import POOL_OFF, Bench, expect, in_turns
from benchmarks.report import Row
from tests.support.interpreter import add_template

_PEER = "A cold Jupyter kernel"


def _in_new_sandbox(bench: Bench) -> float:
    options: dict[str, Any] = bench.server.sdk
    bench.rest()
    began = time.perf_counter()
    with Sandbox.create(**options) as sandbox:
        expect(sandbox.run_code("1").text, "1")
        return (time.perf_counter() - began) * 1000


def _in_cold_kernel(bench: Bench) -> float:
    bench.rest()
    manager = KernelManager(transport="ipc", ip=str(bench.folder / "kernel"))
    began = time.perf_counter()
    manager.start_kernel(cwd=str(bench.folder), stderr=subprocess.DEVNULL)
    client = manager.client()
    try:
        # Jupyter's `wait_for_ready`, and its slow attempts to connect, would add their own waits.
        client.context.reconnect_ivl = 5
        reply = client.execute("1", user_expressions={"one": "1"}, reply=True, timeout=60)
        expect(reply["content"]["user_expressions"]["one"]["data"], {"text/plain": "1"})
        return (time.perf_counter() - began) * 1000
    finally:
        manager.shutdown_kernel(now=True)
        client.context.destroy(linger=0)


def interpreter(bench: Bench) -> Iterator[Row]:
    # The saved memory holds only the server and Python's kernel, whatever else is installed.
    add_template(bench.server, LANGUAGES="", LIBRARIES="")
    for pool, settings in (("warm pool", {}), ("pool off", POOL_OFF)):
        bench.restart(**settings)
        measures = (partial(each, bench) for each in (_in_new_sandbox, _in_cold_kernel))
        ours, theirs = in_turns(bench.count(30), *measures)
        yield Row(
            f'Create to the result of `run_code("1")`, {pool}', ours, _PEER, theirs, "ms", 0.3
        )
