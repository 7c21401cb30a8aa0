"""The SDK's transport drops some cancellations on Python 3.11. `aenv tasks` must not."""

import asyncio

import pytest
from e2b import E2B

from aenv_tasks.cancelling import cancellable


async def test_a_timeout_ends_polling_whenever_it_comes(server):
    client = E2B(**server.sdk)

    async def poll():
        for _ in range(2000):
            await client.AsyncTemplate.get_tags("base")

    for step in range(60):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.002 + step / 10_000):
                await cancellable(poll())
