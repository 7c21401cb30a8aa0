import asyncio

import pytest

from aenv_core.model.errors import CapacityError
from aenv_core.waiting import WaitingRoom


class Node:
    def __init__(self, seconds=60, places=100):
        self.room = WaitingRoom(seconds, places)
        self.free = 0
        self.served = []
        self.on_refusal = lambda name: None

    async def _start(self, name, size):
        async def attempt():
            await asyncio.sleep(0)
            if self.free < size:
                self.on_refusal(name)
                raise CapacityError("it is full")

        await self.room.admit(name[0], attempt, self.room.deadline())
        self.free -= size
        self.served.append(name)

    async def ask(self, name, size=1):
        """The first letter of the name is the owner."""
        waiting, task = len(self.room), asyncio.create_task(self._start(name, size))
        while len(self.room) == waiting and not task.done():
            await asyncio.wait([task], timeout=0.001)
        return task


async def test_owners_take_turns_and_a_newcomer_does_not_overtake():
    node = Node()
    tasks = [await node.ask(name) for name in ("a1", "a2", "a3", "b1", "b2")]
    node.free = 6
    await asyncio.gather(*tasks, await node.ask("a4"))
    assert node.served == ["a1", "b1", "a2", "b2", "a3", "a4"]
    assert len(node.room) == 0


async def test_room_that_comes_free_between_two_owners_tries_goes_to_the_earlier():
    node = Node()
    tasks = [await node.ask(name) for name in ("a1", "a2", "b1", "b2", "c1")]
    turns = ["a1", "b1", "c1", "a2", "b2"]

    def free_one(refused):
        if refused == turns[len(node.served)]:
            node.free = 1

    node.on_refusal = free_one
    async with asyncio.timeout(30):
        await asyncio.gather(*tasks)
    assert node.served == turns


async def test_a_request_too_large_holds_up_only_its_owner_until_it_leaves():
    node = Node()
    large, behind, other = await node.ask("a1", 9), await node.ask("a2"), await node.ask("b1")
    node.free = 2
    await other
    assert node.served == ["b1"]
    large.cancel()
    await behind
    assert (node.served, len(node.room)) == (["b1", "a2"], 0)


@pytest.mark.parametrize(("seconds", "places"), [(0.05, 9), (0, 9), (60, 0)])
async def test_the_refusal_gives_the_cause(seconds, places):
    node = Node(seconds, places)
    for task in [await node.ask("a1"), await node.ask("a2")]:
        with pytest.raises(CapacityError, match="it is full"):
            await task
    node.free = 1
    await (await node.ask("a3"))
    assert node.served == ["a3"]
