import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from aenv_core.model.errors import CapacityError, NotFoundError
from aenv_e2b_api.envd.watchers import Watchers


class Sandbox:
    def __init__(self, sandbox_id):
        self.record = SimpleNamespace(id=sandbox_id)
        self.callbacks = set()
        self.open_watches = 0

    def on_end(self, callback):
        self.callbacks.add(callback)
        return lambda: self.callbacks.discard(callback)

    @asynccontextmanager
    async def watch(self):
        self.open_watches += 1
        try:
            await asyncio.sleep(0)
            yield self
        finally:
            self.open_watches -= 1


async def test_racing_requests_respect_the_limit_and_closing_releases_all():
    watchers, sandbox = Watchers(2), Sandbox("a")
    adds = [watchers.add(sandbox, sandbox.watch(), False) for _ in range(5)]
    results = await asyncio.gather(*adds, return_exceptions=True)
    assert [type(result) for result in results] == [str] * 2 + [CapacityError] * 3
    assert sandbox.open_watches == 2
    await watchers.aclose()
    assert (sandbox.open_watches, sandbox.callbacks) == (0, set())


async def test_watchers_end_with_their_own_sandbox():
    watchers, ending, staying = Watchers(2), Sandbox("a"), Sandbox("b")
    ended = await watchers.add(ending, ending.watch(), False)
    await watchers.add(staying, staying.watch(), False)
    ending.callbacks.pop()()
    await asyncio.sleep(0)
    assert (ending.open_watches, staying.open_watches) == (0, 1)
    with pytest.raises(NotFoundError):
        watchers.get(ending, ended)
    await watchers.aclose()
