"""The gateway's choice of nodes, from their rows alone."""

import asyncio
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest

from aenv_core.builtin.spread import SpreadScheduler
from aenv_core.catalog import nodes
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.cluster.gateway.monitor import NodeMonitor
from aenv_core.cluster.gateway.placing import Placer
from aenv_core.cluster.reports import PULSE, TRAITS, Pulse, Traits
from aenv_core.model.errors import CapacityError, QuotaError, UnavailableError, UnsupportedError
from aenv_core.model.machine import Cpu, Resources
from aenv_core.model.node import Placement
from aenv_core.waiting import WaitingRoom

OLD, NEW = Cpu("model", frozenset({"sse"})), Cpu("model", frozenset({"sse", "avx"}))
USUAL = Traits("unused:1", 600, 6000, "", "vm", 2, 8, 8192, 100_000, OLD)
IDLE = PULSE.dump_json(Pulse(0, True, free_memory_mb=8192, free_disk_mb=1000)).decode()
SMALL = Placement(Resources(1, 64, 64), "vm", "snapshot")


@pytest.fixture
async def make_placer(tmp_path):
    async def make(traits, scheduler=None):
        def join(db):
            for number, each in enumerate(traits):
                nodes.join(db, f"{number:03}", "home", IDLE, TRAITS.dump_json(each).decode())

        await catalog.run(join)
        await (monitor := NodeMonitor(catalog, None, 600)).poll()
        return Placer(monitor, scheduler or SpreadScheduler(), WaitingRoom(0, 0))

    async with open_catalog(tmp_path / "catalog.db") as catalog:
        yield make


async def name_of(node):
    return node.name


@pytest.mark.parametrize("count", [3, 100])
async def test_placements_in_flight_take_every_slot_and_no_more(make_placer, count):
    placer, chosen, release = await make_placer([USUAL] * count), Counter(), asyncio.Event()

    async def hold(node):
        chosen[node.name] += 1
        await release.wait()

    held = [asyncio.create_task(placer.place(SMALL, hold)) for _ in range(2 * count)]
    await asyncio.sleep(0)
    assert list(chosen.values()) == [2] * count
    with pytest.raises(CapacityError):
        await placer.place(SMALL, hold)
    release.set()
    await asyncio.gather(*held)
    assert await placer.place(SMALL, name_of)


async def test_a_refusal_goes_to_the_next_node_unless_it_is_the_keys(make_placer):
    placer = await make_placer([USUAL] * 3)

    def refusing(*errors):
        async def start(node):
            if int(node.name) < len(errors):
                raise errors[int(node.name)]
            return node.name

        return placer.place(SMALL, start)

    assert await refusing(CapacityError(), UnsupportedError()) == "002"
    with pytest.raises(CapacityError):
        await refusing(UnsupportedError(), CapacityError(), UnsupportedError())
    with pytest.raises(QuotaError):
        await refusing(QuotaError())


async def test_memory_goes_only_to_a_cpu_that_can_run_it(make_placer):
    placer = await make_placer([USUAL] * 50 + [replace(USUAL, cpu=NEW)])
    assert await placer.place(replace(SMALL, cpu=NEW), name_of) == "050"
    for foreign in (replace(SMALL, cpu=Cpu("other", frozenset())), replace(SMALL, vmm="other")):
        with pytest.raises(UnsupportedError, match="other"):
            await placer.place(foreign, name_of)


async def test_in_a_large_cluster_the_scheduler_sees_few_nodes_and_the_holders(make_placer):
    scheduler = Mock(wraps=SpreadScheduler())
    holder = replace(USUAL, snapshots=frozenset({SMALL.snapshot_id}))
    placer = await make_placer([USUAL] * 299 + [holder], scheduler)
    for _ in range(50):
        await placer.place(SMALL, name_of)
    whole, *offers = ([node.id for node in call.args[1]] for call in scheduler.rank.call_args_list)
    assert len(whole) == 300
    assert all(len(offer) < 20 and "299" in offer for offer in offers)


async def test_no_node_is_no_shortage(make_placer):
    with pytest.raises(UnavailableError):
        await (await make_placer([])).place(SMALL, name_of)


async def test_a_node_that_has_fetched_ahead_is_preferred_until_it_is_far_fuller(make_placer):
    placer = await make_placer([replace(USUAL, max_sandboxes=1000)] * 30)
    chosen, release = [], asyncio.Event()

    async def hold(node):
        chosen.append(node.name)
        await release.wait()

    held = [asyncio.create_task(placer.place(SMALL, hold, {"025", "gone"})) for _ in range(40)]
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(*held)
    assert (chosen[:32], chosen.count("025")) == (["025"] * 32, 32)

    async def refuse_there(node):
        if node.name == "025":
            raise CapacityError("full")
        return node.name

    assert await placer.place(SMALL, refuse_there, {"025"}) != "025"
