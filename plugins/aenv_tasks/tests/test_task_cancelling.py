import asyncio
from contextlib import suppress

import pytest

from aenv_tasks.cancelling import cancellable


async def test_a_timeout_ends_work_that_drops_cancellations():
    dropped = []

    async def work():
        for number in range(2):
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            dropped.append(number)
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await cancellable(work())

    assert dropped == [0, 1]
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_result_that_comes_after_the_timeout_does_not_count():
    async def work():
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "late"

    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            await cancellable(work())


async def test_results_and_errors_pass_through():
    async def fail():
        raise KeyError("lost")

    assert await cancellable(asyncio.sleep(0, "result")) == "result"
    with pytest.raises(KeyError, match="lost"):
        await cancellable(fail())
