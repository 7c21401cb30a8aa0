"""A node with as many sandboxes as its settings allow."""

import pytest

from aenv_core.model.errors import CapacityError
from aenv_core.model.keys import ADMIN
from aenv_core.model.sandbox import SandboxFilter, SandboxRequest
from aenv_core.testing.fakes import open_fake_node


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "most", [20, pytest.param(16384, marks=[pytest.mark.slow, pytest.mark.large])]
)
async def test_it_holds_them_all_and_refuses_one_more(most):
    settings = {"max_count": most, "queue_seconds": 0, "metrics_seconds": 0}
    async with open_fake_node(sandboxes=settings, pool={"max_total": 0}) as node:
        request = SandboxRequest("base", 3600, {"run": "r"}, memory_mb=128)
        for _ in range(most):
            made = await node.sandboxes.create(ADMIN, request)
            # The connections to so many agents would take more files than a test may open.
            (await node.sandboxes.ownership.find(made.id)).state.instance.abandon()
        with pytest.raises(CapacityError):
            await node.sandboxes.create(ADMIN, request)
        assert await node.sandboxes.count_matches(ADMIN, SandboxFilter()) == most
        assert len(await node.sandboxes.list(ADMIN)) == len(node.vmm.machines) == most
