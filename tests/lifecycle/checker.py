"""Compares a fake node with the states that the model holds possible."""

import asyncio
import json
from collections import defaultdict
from dataclasses import astuple, replace

from aenv_core.catalog import quotas
from aenv_core.machines.node_load import Load
from aenv_core.model.keys import ADMIN
from aenv_core.model.record import Ending
from aenv_core.model.sandbox import Tier
from tests.lifecycle.calls import DISK_MARK, MEMORY_MARK
from tests.lifecycle.model import Contents

STEP_SECONDS = 1
"""No step takes longer, so the model knows each new deadline to within this."""


def _contents_of(guest):
    marks = guest.disk.get(DISK_MARK, b""), guest.memory.get(MEMORY_MARK, b"")
    return Contents(*(mark.decode().strip() for mark in marks), len(guest.programs))


def _is_near(expected, actual):
    if expected is None or actual is None:
        return expected is actual
    return abs(expected - actual) <= STEP_SECONDS


def _is_subsequence(part, whole):
    rest = iter(whole)
    return all(each in rest for each in part)


class Checker:
    def __init__(self, node, database):
        """`database` is a plain sqlite3 connection to the catalog, since each step reads that."""
        self._node, self._database = node, database
        self.alive = {}
        """The possible states of each sandbox, by id."""
        self.ended = {}
        """Likewise, of those whose records are yet to be checked."""
        self.records = {}
        """The live sandboxes as the node last listed them."""
        self._recorded = defaultdict(tuple)
        """The kinds of each sandbox's events in the catalog."""
        self._announced = defaultdict(tuple)
        """Likewise, as observers were told."""
        self._last_event = 0
        self._machine_ids = {}
        self._checked = set()

    def read_events(self):
        """Returns the ids of sandboxes that have started, and that the model does not know."""
        query, started = "SELECT id, content FROM events WHERE id > ? ORDER BY id", []
        for number, content in self._database.execute(query, [self._last_event]).fetchall():
            self._last_event, event = number, json.loads(content)
            sandbox_id = event["sandbox_id"]
            assert sandbox_id not in self._checked, f"{event} came after the end"
            self._recorded[sandbox_id] += (event["kind"],)
            if event["kind"] == "started" and sandbox_id not in self.alive:
                started.append(sandbox_id)
        return started

    def read_machine_ids(self):
        """Of each sandbox that has a row, one for each member. A saved sandbox has none."""
        rows = self._database.execute("SELECT id, machine_id, sidecar_machines FROM sandboxes")
        self._machine_ids = {
            sandbox_id: [name for name in (main, *dict(json.loads(sidecars))) if name]
            for sandbox_id, main, sidecars in rows
        }
        return self._machine_ids

    async def compare(self, *, may_lose_events=False):
        """Narrow each sandbox's states to those that fit the node. Call `read_events` first."""
        node = self._node
        self.read_machine_ids()
        self.records = {each.id: each for each in await node.sandboxes.list(ADMIN)}
        assert self.records.keys() <= self.alive.keys(), "a sandbox came from nowhere, or came back"
        assert self._load(Tier.FROZEN).machines <= node.settings.sandboxes.max_count
        for event in node.events:
            self._announced[event.sandbox.id] += (event.kind,)
        node.events.clear()
        for sandbox_id, states in list(self.alive.items()):
            if record := self.records.get(sandbox_id):
                self.alive[sandbox_id] = self._fitting(record, states)
                self._compare_announcements(sandbox_id, may_lose_events)
            else:
                self.ended[sandbox_id] = {state for state in states if state.ending}
                assert self.ended[sandbox_id], f"{sandbox_id} has gone, but should be in {states}"
                del self.alive[sandbox_id]

    def _load(self, *tiers):
        """Of the sandboxes that run, or are paused at one of these tiers."""
        counted = (r for r in self.records.values() if not r.pause or r.pause.tier in tiers)
        return Load.of_all(size for record in counted for size in record.sizes)

    def _fitting(self, record, states):
        deadline = record.deadline and record.deadline.timestamp()
        seen = {
            "ending": None,
            "is_paused": bool(record.pause),
            "boots": bool(record.pause and not record.pause.keeps_memory),
            "memory_mb": record.resources.memory_mb,
            "internet": record.egress.internet,
            "lifecycle": record.lifecycle,
            "events": self._recorded[record.id],
            "members": len(record.sizes),
        }
        assert record.state == ("paused" if record.pause else "running")
        machines = [self._node.vmm.machines.get(each) for each in self._machine_ids[record.id]]
        if not record.pause:
            assert machines, f"{record.id} runs without a machine"
            assert all(machines), f"{record.id} runs without some of its machines"
            assert not any(m.cause_of_end for m in machines), f"{record.id} runs on a dead machine"
            contents = {_contents_of(machine.guest) for machine in machines}
            assert len(contents) == 1, f"the members of {record.id} have parted: {contents}"
            (seen["contents"],) = contents
        if machines and all(machines):
            self._check_machines(record, machines)
        fitting = {
            state if state.deadline == deadline else replace(state, deadline=deadline)
            for state in states
            if seen.items() <= vars(state).items() and _is_near(state.deadline, deadline)
        }
        assert fitting, f"{record.id} is {seen} until {deadline}, but should be in {states}"
        return fitting

    def _check_machines(self, record, machines):
        network, slots = self._node.network, [machine.spec.network.index for machine in machines]
        for machine, slot, size in zip(machines, slots, record.sizes, strict=True):
            assert machine.is_frozen == bool(record.pause), f"{record.id} is wrongly (un)frozen"
            assert network.egress[slot] == record.egress
            assert machine.resources.memory_mb <= size.memory_mb
            assert network.linked.get(slot) == (record.group and slots)
            assert record.pause or slot not in network.cut, f"{record.id} runs with its links cut"
        if record.group:
            names = [machine.guest.disk["/etc/hostname"].decode().strip() for machine in machines]
            assert names == [layout.name for layout in record.group.layouts]

    def _compare_announcements(self, sandbox_id, may_lose_events):
        announced, recorded = self._announced[sandbox_id], self._recorded[sandbox_id]
        if may_lose_events:
            # Observers hear of an end before the catalog has it, so a crash can undo that end.
            assert _is_subsequence(announced, (*recorded, "ended")), (
                sandbox_id,
                announced,
                recorded,
            )
            self._announced[sandbox_id] = recorded
        else:
            assert announced == recorded, (sandbox_id, announced, recorded)

    def allow_loss_of_unrecorded_ends(self):
        """For a restart: the next server reports a row without its machine as lost."""
        for sandbox_id, states in self.ended.items():
            if "ended" not in self._recorded[sandbox_id]:
                states |= {replace(state, ending=Ending.NODE_LOST) for state in states}

    async def check_records(self):
        """Of the sandboxes whose ends the catalog has. Returns their endings."""
        endings = []
        for sandbox_id in [each for each in self.ended if "ended" in self._recorded[each]]:
            states, events = self.ended.pop(sandbox_id), self._recorded.pop(sandbox_id)
            ending = (await self._node.sandboxes.record(ADMIN, sandbox_id)).ending
            possible = {(state.ending, state.events) for state in states}
            assert (ending, events) in possible, f"{sandbox_id}: {ending, events} not in {possible}"
            self._checked.add(sandbox_id)
            endings.append(ending)
        return endings

    def leaks(self, pooled):
        """What the host holds beyond the sandboxes' machines and `pooled` others."""
        node = self._node
        rows = self.read_machine_ids()
        machines = node.vmm.machines
        spare = machines.keys() - {name for each in self.alive for name in rows[each]}
        found = {
            "machines": spare if len(spare) > pooled else set(),
            "slots": node.network.slots.keys() ^ {m.spec.network.index for m in machines.values()},
            "disks": {path.name for path in node.volume.private.iterdir()} ^ machines.keys(),
            "rows": rows.keys() - self.alive.keys() - self.ended.keys(),
            "cut links": set(node.network.cut),
        }
        return {kind: names for kind, names in found.items() if names}

    async def check_for_leaks(self):
        """Saves and endings go on in the background, so this waits for a moment without any."""
        for _ in range(40):
            if not (leaks := self.leaks(self._node.settings.pool.max_total)):
                break
            await asyncio.sleep(STEP_SECONDS / 80)
        assert not leaks
        assert not self._node.vmm.misuses
        await self._check_counts()

    async def _check_counts(self):
        """The node's load and the key's use are those of the sandboxes that exist."""
        node = self._node
        self.records = {each.id: each for each in node.sandboxes.local()}
        running = self._load()
        assert node.sandboxes._admission.load == self._load(Tier.FROZEN)
        assert node.sandboxes.report().sandboxes == running.machines
        if self.read_machine_ids().keys() == self.records.keys():  # or an end is yet to be recorded
            use = await node.catalog.run(quotas.use_of, ADMIN)
            assert astuple(use)[:3] == (running.machines, running.cpus, running.promised_mb)
