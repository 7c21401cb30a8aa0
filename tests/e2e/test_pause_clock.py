"""On default settings, a pause does not count against a sandbox's programs, in any tier."""

import asyncio
import time

import pytest

from aenv_core.model.keys import ADMIN
from aenv_core.model.sandbox import Resumption, SandboxRequest
from tests.support.client import Client, output, start_traced, start_web, succeeded, websocket
from tests.support.envd import wait_until
from tests.support.node import Node
from tests.support.rig import shell

# Notes the clocks' longest step, until it is told to end.
WATCHER = """
import os, time
def read(): return time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)
last, longest = read(), 0
open('/tmp/watching', 'w')
while not os.path.exists('/tmp/enough'):
    time.sleep(0.05)
    now = read()
    last, longest = now, max(longest, *(new - old for new, old in zip(now, last)))
print(longest)
"""
PAUSE_SECONDS = 3


@pytest.fixture
def client(server):
    """With the default `[pause]`."""
    client = Client(server)
    earlier = client.listed()
    yield client
    for name in client.listed() - earlier:
        client.http.delete(f"/sandboxes/{name}")


def watch_clocks(sandbox):
    sandbox.files.write("/tmp/watcher.py", WATCHER)
    sandbox.commands.run("python3 /tmp/watcher.py > /tmp/longest", background=True, timeout=0)
    wait_until(lambda: sandbox.files.exists("/tmp/watching"))


def longest_step(sandbox):
    wait = "touch /tmp/enough; until test -s /tmp/longest; do sleep 0.05; done"
    return float(output(sandbox, f"{wait}; cat /tmp/longest"))


def notes(client, sandbox):
    log = succeeded(client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}"))["log"]
    return [entry["message"] for entry in log if "counted a pause" in entry["message"]]


def test_clocks_and_the_kernels_timers_stand_still_and_an_idle_sandbox_stays_frozen(client):
    busy, idle = client.create(), client.create()
    watch_clocks(busy)
    timer = "import signal, time\nsignal.alarm(1000)\nwhile True:\n time.sleep(0.05)\n"
    timer += " print(signal.getitimer(signal.ITIMER_REAL)[0], flush=True)"
    busy.commands.run(f"python3 -c '{timer}' > /tmp/left", background=True, timeout=0)
    output(busy, "until test -s /tmp/left; do sleep 0.05; done")
    idle.pause()
    began = time.monotonic()
    busy.pause()
    wait_until(lambda: client.info(busy)["pauseTier"] == "local")
    time.sleep(PAUSE_SECONDS)
    assert [client.info(each)["pauseTier"] for each in (busy, idle)] == ["local", "frozen"]
    busy.connect()
    most = time.monotonic() - began - PAUSE_SECONDS / 2
    assert longest_step(busy) < most
    left = [float(line) for line in output(busy, "sleep 0.2; cat /tmp/left").split()[:-1]]
    assert max(map(float.__sub__, left, left[1:])) < most
    assert notes(client, busy) == []


def test_a_pause_in_which_the_server_is_down_does_not_count_either(client):
    sandbox = client.create()
    watch_clocks(sandbox)
    began = time.monotonic()
    sandbox.pause()
    client.server.kill()
    time.sleep(PAUSE_SECONDS)
    client.server.start()
    sandbox.connect()
    most = time.monotonic() - began - PAUSE_SECONDS / 2
    assert longest_step(sandbox) < most


def test_one_that_cannot_be_saved_is_thawed_and_its_log_says_so(client):
    sandbox = client.create()
    start_traced(sandbox)
    sandbox.pause()
    wait_until(lambda: client.info(sandbox)["pauseProblem"])
    sandbox.connect()
    assert output(sandbox, "echo runs") == "runs"
    (note,) = notes(client, sandbox)
    assert "traced" in note


def test_one_with_a_websocket_stays_frozen(client):
    sandbox = client.create()
    start_web(sandbox)
    with websocket(client.server, sandbox) as connection:
        assert connection.recv() == "hello"
        sandbox.pause()
        time.sleep(PAUSE_SECONDS)
        assert client.info(sandbox)["pauseTier"] == "frozen"
        sandbox.connect()
        connection.send("still here")
        assert connection.recv() == "still here"
    (note,) = notes(client, sandbox)
    assert "connections" in note


async def test_a_resume_restores_one_whose_save_was_still_waiting():
    node = Node()
    try:
        await node.start()
        sandboxes = node.sandboxes
        sandboxes._tiers._saving = asyncio.Semaphore(0)  # as if other sandboxes' saves came first
        name = (await sandboxes.create(ADMIN, SandboxRequest("base", 3600))).id
        uptime = "cut -d ' ' -f 1 /proc/uptime"
        began = time.monotonic()
        before = await shell(await sandboxes.enter(name), f"sleep 600 > /dev/null 2>&1 & {uptime}")
        await sandboxes.pause(ADMIN, name)
        await asyncio.sleep(2)
        await sandboxes.resume(ADMIN, name, Resumption(3600))
        after = await shell(await sandboxes.enter(name), uptime)
        assert (await sandboxes.get(ADMIN, name)).started_by == "restore"
        assert 0 <= float(after) - float(before) < time.monotonic() - began - 1.5
    finally:
        await node.aclose()
