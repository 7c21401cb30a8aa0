"""Listings and tokens come from the catalog, which may lag behind a sandbox's end."""

import asyncio

from aenv_core.catalog import sandboxes as rows
from aenv_core.model.keys import ADMIN
from aenv_core.model.sandbox import SandboxFilter, SandboxRequest

REQUEST = SandboxRequest("base", 3600, {"run": "r"})


async def expect_only(node, sandbox):
    assert await node.sandboxes.list(ADMIN) == [sandbox]
    assert await node.sandboxes.access_tokens() == {sandbox.id: sandbox.access_token}
    for wanted in (SandboxFilter(), SandboxFilter(labels=REQUEST.labels)):
        assert await node.sandboxes.count_matches(ADMIN, wanted) == 1


async def test_a_killed_sandbox_whose_row_has_to_stay_is_not_listed(node):
    kept, killed = [await node.sandboxes.create(ADMIN, REQUEST) for _ in range(2)]
    with node.faults.failing("catalog.remove"):
        await node.sandboxes.kill(ADMIN, killed.id)
        assert await node.catalog.run(rows.find, killed.id)
        await expect_only(node, kept)
    while await node.catalog.run(rows.find, killed.id):
        await asyncio.sleep(1)
    await expect_only(node, kept)


async def test_a_sandbox_whose_end_is_being_recorded_is_not_listed(node):
    kept, lost = [await node.sandboxes.create(ADMIN, REQUEST) for _ in range(2)]
    with node.faults.holding("catalog.remove") as recording:
        (await node.machine(lost.id)).die("it crashed")
        await recording.arrived.wait()
        await expect_only(node, kept)
