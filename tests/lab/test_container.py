"""The container backend on the lab's kernel, which has only cgroup v2."""

import pytest_asyncio

from aenv_core.testing.vmm import VmmSuite
from tests.support.rig import open_rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig():
    async with open_rig() as rig:
        yield rig


class TestContainer(VmmSuite):
    generations, busy_saves = 2, 3
