import pytest_asyncio

from tests.support.rig import open_rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig():
    async with open_rig() as rig:
        yield rig


@pytest_asyncio.fixture(loop_scope="module")
async def rig(shared_rig):
    yield shared_rig
    await shared_rig.stop_all()
