"""The proxy's idle connections to real sandboxes, on a node in the test's own process."""

import asyncio
from pathlib import Path

import httpx
import pytest

from aenv_core.interfaces.frontend import PortTarget
from aenv_core.model.keys import ADMIN
from aenv_core.model.sandbox import Resumption, SandboxRequest
from aenv_core.server.proxy import reuse
from aenv_core.server.proxy.port_proxy import PortProxy
from tests.support.node import Node
from tests.support.rig import shell

PROGRAM = (Path(__file__).parents[1] / "support/guest_keep_alive.py").read_text()
PORT = 8000
COUNT_OPEN = f"awk '$2 ~ /:{PORT:04X}$/ && $4 == \"01\"' /proc/net/tcp | wc -l"


class Site:
    def __init__(self, sandboxes):
        self.sandboxes, self.proxy = sandboxes, PortProxy(sandboxes.enter, relay=None)

    async def start(self, kind):
        self.id = (await self.sandboxes.create(ADMIN, SandboxRequest("base", 3600))).id
        await self.run(
            f"cat > /tmp/server.py <<'END'\n{PROGRAM}END\n"
            f"python3 /tmp/server.py 0.0.0.0 {PORT} {kind} > /tmp/out 2>&1 < /dev/null &\n"
            "until grep -qs ready /tmp/out; do sleep 0.02; done"
        )

    async def run(self, script):
        return await shell(await self.sandboxes.enter(self.id), script)

    async def connection_number(self):
        target = PortTarget(self.id, PORT, pytest.fail)
        transport = httpx.ASGITransport(lambda *request: self.proxy.http(target, *request))
        async with httpx.AsyncClient(transport=transport) as client:
            return (await client.get("http://sandbox/")).json()


@pytest.fixture
async def site(monkeypatch):
    monkeypatch.setattr(reuse, "_IDLE_SECONDS", 3600)
    node = Node(pool={"max_total": 0})
    try:
        await node.start()
        yield Site(node.sandboxes)
    finally:
        await node.aclose()


async def test_no_connection_outlasts_a_snapshot_a_rollback_or_a_pause(site, monkeypatch):
    monkeypatch.setattr(reuse, "_TRIAL_SECONDS", 3600)

    async def expect_new_connections(first):
        assert int(await site.run(COUNT_OPEN)) == 0
        numbers = [await site.connection_number() - first for _ in range(4)]
        assert numbers == [0, 1, 0, 0]
        assert int(await site.run(COUNT_OPEN)) == 2

    await site.start("threads")
    await expect_new_connections(0)
    await site.sandboxes.snapshot(ADMIN, site.id, "saved")
    await expect_new_connections(2)
    await site.sandboxes.rollback(ADMIN, site.id, "saved")
    await expect_new_connections(2)
    await site.sandboxes.pause(ADMIN, site.id)
    # It would stay frozen if it had a connection to the outside.
    while (await site.sandboxes.get(ADMIN, site.id)).pause.tier == "frozen":
        await asyncio.sleep(0.05)
    await site.sandboxes.resume(ADMIN, site.id, Resumption(3600))
    await expect_new_connections(4)


async def test_a_server_with_one_thread_serves_every_client(site):
    await site.start("one-thread")
    assert [await site.connection_number() for _ in range(3)] == [0, 1, 2]
    together = await asyncio.gather(*(site.connection_number() for _ in range(4)))
    assert sorted(together) == [3, 4, 5, 6]
    fetch = (
        f"import urllib.request as u; print(u.urlopen('http://127.0.0.1:{PORT}').read().decode())"
    )
    assert int(await site.run(f'python3 -c "{fetch}"')) == 7
