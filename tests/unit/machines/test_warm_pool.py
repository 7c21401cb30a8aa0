import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from aenv_core.clock import Clock
from aenv_core.machines.node_load import Load
from aenv_core.machines.pool import Pool
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import Resources
from aenv_core.model.record import Ending
from aenv_core.settings.workloads import PoolSettings

SHAPE = Resources(1, 64, 64)
A, B = SimpleNamespace(id="a", memory={}), SimpleNamespace(id="b", memory={})
COLD = [SimpleNamespace(id=f"cold-{number}", memory={}) for number in range(3)]


class Node:
    """Stands in for both the instances and the admission."""

    load, loads = Load(), Mock()
    blank = SimpleNamespace(id="blank")

    def __init__(self):
        self.booted, self.ended = [], []
        self.room, self.broken = True, False
        self.end = self.ended.append

    def load_of_start(self, *_):
        return Load()

    def refusal(self, *_):
        return None

    def is_short_of_memory(self):
        return not self.room

    def suits_blank(self, snapshot):
        return snapshot.id.startswith("cold")

    def end_if_unused(self, blank):
        if blank.of == "blank":
            self.end(blank)

    async def start_ready(self, snapshot, _resources, _terms, blank=None):
        await asyncio.sleep(0)
        if blank and not self.broken:
            blank.of = snapshot.id
            return blank
        self.booted.append(Mock(of=snapshot.id, lost=None))
        if self.broken:
            raise AenvError("broken")
        return self.booted[-1]


@pytest.fixture
def node():
    return Node()


@pytest.fixture
async def make_pool(node):
    pools = []

    def make(**settings):
        pools.append(Pool(PoolSettings(**settings), node, node, Clock()))
        return pools[-1]

    yield make
    await pools[0].aclose()


async def at_rest(node):
    seen = None
    while seen != (seen := (len(node.booted), len(node.ended))):
        await asyncio.sleep(0.15)


async def test_a_miss_is_followed_by_a_hit(node, make_pool):
    pool = make_pool()
    await pool.take(A, SHAPE)
    await at_rest(node)
    assert len(node.booted) == 2
    assert await pool.take(A, SHAPE) is node.booted[1]
    assert await pool.take(A, Resources(2, 64, 64)) is node.booted[2]


async def test_a_lost_instance_is_never_handed_out(node, make_pool):
    pool = make_pool()
    await pool.take(A, SHAPE)
    await at_rest(node)
    (on_lost,) = node.booted[1].watch.call_args.args
    on_lost(Ending.CRASHED, "killed")
    assert await pool.take(A, SHAPE) is node.booted[2]
    assert node.ended == [node.booted[1]]


async def test_the_newest_demand_takes_the_last_place(node, make_pool):
    pool = make_pool(max_total=1)
    for snapshot in (A, B):
        await pool.take(snapshot, SHAPE)
        await at_rest(node)
    assert [each.of for each in node.booted] == ["a", "a", "b", "b"]
    assert node.ended == [node.booted[1]]


async def test_nothing_is_booted_ahead_on_a_full_node(node, make_pool):
    node.room = False
    await make_pool().take(A, SHAPE)
    await at_rest(node)
    assert len(node.booted) == 1


async def test_a_failing_boot_is_not_repeated(node, make_pool):
    await make_pool().take(A, SHAPE)
    node.broken = True
    await at_rest(node)
    assert len(node.booted) == 2


async def test_shrinking_gives_up_the_oldest_demand_first(node, make_pool):
    pool = make_pool()
    for snapshot in (A, B):
        await pool.take(snapshot, SHAPE)
    await at_rest(node)
    assert not pool.shrink(2)
    assert pool.shrink(1)
    await at_rest(node)
    assert ([each.of for each in node.ended], len(node.booted)) == (["a"], 4)


async def test_a_new_template_takes_a_blank_of_its_size(node, make_pool):
    pool = make_pool()
    await pool.take(COLD[0], SHAPE)
    await at_rest(node)
    (blank,) = [each for each in node.booted if each.of == "blank"]
    assert await pool.take(COLD[1], Resources(2, 64, 64)) is not blank
    assert await pool.take(COLD[2], SHAPE) is blank


async def test_a_blank_that_fails_to_get_its_template_is_ended(node, make_pool):
    pool = make_pool()
    await pool.take(COLD[0], SHAPE)
    await at_rest(node)
    node.broken = True
    with pytest.raises(AenvError):
        await pool.take(COLD[1], SHAPE)
    assert [each.of for each in node.ended] == ["blank"]
