import asyncio
import gc

import pytest

from aenv_core.host.tasks import Tasks
from aenv_core.model.errors import ConflictError


@pytest.mark.parametrize(("error", "is_logged"), [(ConflictError, False), (KeyError, True)])
async def test_only_a_surprise_is_logged_after_the_caller_has_left(caplog, error, is_logged):
    tasks, go_on = Tasks(), asyncio.Event()

    async def work():
        await go_on.wait()
        raise error("no")

    caller = asyncio.create_task(tasks.finish(work()))
    await asyncio.sleep(0)
    caller.cancel()
    await asyncio.wait([caller])
    go_on.set()
    await tasks.aclose(grace_seconds=60)
    del caller
    gc.collect()
    assert [record.name for record in caplog.records] == ["aenv_core.host.tasks"] * is_logged
