import asyncio

import pytest

from aenv_core.host.tasks import to_completion


@pytest.mark.parametrize("fails", [False, True])
async def test_repeated_cancellations_wait_for_the_work(fails):
    work = asyncio.Future()
    caller = asyncio.create_task(to_completion(work))
    for _ in range(3):
        await asyncio.sleep(0)
        caller.cancel()
    await asyncio.sleep(0)
    assert not caller.done()
    assert not work.done()
    if fails:
        work.set_exception(OSError())
    else:
        work.set_result(None)
    with pytest.raises(asyncio.CancelledError):
        await caller
