"""Reads that fail or stall, with real storage and machines that run nothing."""

import asyncio
import os
from contextlib import ExitStack, aclosing
from dataclasses import replace
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_core.clock import Clock
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import Instances
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import Capabilities
from aenv_core.model.snapshot import IMAGE
from aenv_core.settings.schema import Settings
from aenv_core.settings.workloads import TemplateSettings
from aenv_core.templates.engine import BuildEngine
from tests.unit.snapshots.depot import OWNER, RESOURCES, open_depot

CAUSE = "a block failed its checksum"


class Node:
    def __init__(self, depot):
        self.depot, self.on_start = depot, AsyncMock()
        network = AsyncMock()
        network.acquire.return_value = Mock(index=1)
        vmm = Mock(start=self._start, capabilities=Capabilities())
        self.instances = Instances(Settings(), vmm, "vmm", network, depot.snapshots, Clock())

    async def _start(self, spec):
        await self.on_start(spec)
        return AsyncMock(wait=asyncio.Event().wait)

    async def template(self):
        draft = replace(self.depot.draft(b"disk"), format="ext4")
        bare = await self.depot.add({})
        with ExitStack() as held:
            return await self.depot.snapshots.add(OWNER, bare, {IMAGE: draft}, held)

    def fail_read(self, snapshot):
        self.depot.snapshots.source.report(snapshot.files[IMAGE], CAUSE)


@pytest.fixture
async def node(tmp_path, monkeypatch):
    monkeypatch.setattr(Instances, "_make_disk", Mock())
    monkeypatch.setattr(Instances, "greet", AsyncMock())
    monkeypatch.setattr(Instance, "connect", Mock())
    async with open_depot(tmp_path) as depot:
        node = Node(depot)
        async with aclosing(node.instances):
            yield node
            for instance in node.instances.live():
                node.instances.end(instance)


async def test_a_read_that_fails_while_the_machine_starts_is_not_missed(node):
    template = await node.template()
    node.fail_read(template)
    assert not (await node.instances.start(template, RESOURCES)).lost
    node.on_start.side_effect = lambda _: node.fail_read(template)
    assert (await node.instances.start(template, RESOURCES)).lost == CAUSE


async def test_starts_that_wait_for_blocks_do_not_hold_up_local_ones(node, monkeypatch, tmp_path):
    remote, local, device = await node.template(), await node.template(), tmp_path / "device"
    count, all_wait, arrived = 2 * len(os.sched_getaffinity(0)), asyncio.Event(), asyncio.Event()

    async def attach(_, file, source, hint):
        return device if file in remote.files.values() else source.local_path(file)

    async def stall(spec):
        if node.on_start.call_count == count:
            all_wait.set()
        if spec.disks.image == device:
            await arrived.wait()

    monkeypatch.setattr("aenv_core.builtin.local.LocalBlockStorage.attach", attach)
    node.on_start.side_effect = stall
    stalled = asyncio.gather(*(node.instances.start(remote, RESOURCES) for _ in range(count)))
    try:
        async with asyncio.timeout(5):
            await all_wait.wait()
            await node.instances.start(local, RESOURCES)
    finally:
        arrived.set()
        await stalled


@pytest.mark.parametrize("when", ["flush", "save"])
async def test_a_read_that_fails_while_a_template_is_saved_fails_its_build(node, monkeypatch, when):
    async def take(instance, *_, **__):
        getattr(instance.machine, when).side_effect = lambda *_: node.fail_read(template)
        await instance.save(instance.disk, None, {})
        return template

    template = await node.template()
    parts = (
        node.depot.catalog,
        node.depot.snapshots,
        Mock(),
        node.instances,
        Mock(),
        Mock(save=take),
    )
    engine = BuildEngine(*parts, TemplateSettings())
    engine.template_format = "a format"
    monkeypatch.setattr("aenv_core.templates.engine.run_script", AsyncMock())
    with pytest.raises(AenvError, match=CAUSE):
        await engine.warm_up(OWNER, template, RESOURCES, ExitStack(), Mock())
