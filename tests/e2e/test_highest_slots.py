"""Real sandboxes on the slots that only a node with very many sandboxes reaches."""

import pytest

from aenv_core.model.keys import ADMIN
from aenv_core.model.sandbox import Resumption, SandboxRequest, Tier
from aenv_core.network.layout import SLOT_INDEXES, NetworkLayout
from tests.support.node import Node
from tests.support.rig import shell

SERVE = "python3 -m http.server 8000 > /dev/null 2>&1 &"
WAIT = "until grep -q ':1F40 ' /proc/net/tcp; do sleep 0.02; done"


@pytest.mark.only_on("container", reason="the node in the test's process has that VMM")
async def test_they_have_ids_of_their_own_and_survive_a_restart_and_a_restore(monkeypatch):
    monkeypatch.setattr(NetworkLayout, "indexes", SLOT_INDEXES[-12:])
    node = Node(sandboxes={"max_count": 16384}, pool={"max_total": 0})
    try:
        await node.start()
        names = [
            (await node.sandboxes.create(ADMIN, SandboxRequest("base", 3600))).id for _ in range(3)
        ]
        for name in names:
            await shell(
                await node.sandboxes.enter(name), f"echo {name} > /tmp/name; {SERVE} {WAIT}"
            )
        await node.stop()
        await node.start()
        await node.sandboxes.pause(ADMIN, names[0])
        await node.sandboxes.wait_for_tier(ADMIN, names[0], Tier.LOCAL)
        await node.sandboxes.resume(ADMIN, names[0], Resumption(3600))
        roots = set()
        for name in names:
            inside = await node.sandboxes.enter(name)
            (await inside.dial(8000)).close()
            own_name, _, root, *_ = (
                await shell(inside, "cat /tmp/name /proc/self/uid_map")
            ).split()
            assert own_name == name
            roots.add(int(root))
        assert len(roots) == 3
        assert roots <= set(range(0x3EF4_0000, 0x3F00_0000, 1 << 16))
    finally:
        await node.aclose()
