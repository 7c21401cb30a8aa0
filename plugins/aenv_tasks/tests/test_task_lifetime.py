"""The moments that a test with a real server cannot hit."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from aenv_client.environments.plan import Plan
from aenv_client.errors import CapacityError
from aenv_tasks.building import BuiltEnvironment
from aenv_tasks.checking import check_task
from aenv_tasks.errors import TaskError
from aenv_tasks.progress import JobLog, ProgressDisplay
from aenv_tasks.runner import Runner
from aenv_tasks.task import load_task
from aenv_tasks.workspace import open_workspace


async def test_a_server_that_stays_full_is_an_error(write_task):
    api = AsyncMock(**{"call.side_effect": CapacityError("all is taken", 429)})
    source = load_task("task", write_task(), pytest.fail).source
    built = BuiltEnvironment(source, "", Plan("/v2/sandboxes", {}, {}, {}), [])
    with pytest.raises(TaskError, match="no room for a sandbox: all is taken"):
        async with open_workspace(api, built, {}, 0.01, JobLog(print, pytest.fail, None)):
            pass


async def test_a_sandbox_whose_create_was_cancelled_is_killed_by_its_label(write_task):
    creates = asyncio.Queue()

    async def call(method, path, body=None):
        if path == "/v2/sandboxes":
            creates.put_nowait(body)
            await asyncio.Event().wait()
        if path.endswith("/tags"):
            return [{"tag": "default", "buildID": "1"}]
        image = {"entrypoint": [], "cmd": [], "healthcheck": None}
        return image if path.endswith("/command") else {"status": "ready", "logEntries": []}

    api = AsyncMock(call=call)
    runner = Runner(api, ProgressDisplay(1), 1, False, False, None)
    folders = {"task": write_task({"tests/test.sh": ""})}
    running = asyncio.create_task(runner.run(folders, lambda built: check_task(built, None)))
    labels = (await creates.get())["metadata"]
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    api.kill_run.assert_awaited_once_with({"aenv.check": labels["aenv.check"]})
