"""Seeded sequences of operations on real sandboxes, with failures, checked against a model."""

import asyncio
import itertools
import os
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import pytest
import uvloop
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from aenv_core.model.errors import (
    CapacityError,
    ConflictError,
    SandboxNotFoundError,
    SandboxPausedError,
)
from aenv_core.model.guest import Command, Exit
from aenv_core.model.keys import ADMIN
from aenv_core.model.sandbox import Resumption, Sandbox, SandboxRequest, Tier
from tests.support import leaks
from tests.support.node import FAULTS, InjectedError, Node

PLACES = 4
# Each of them first waits for room, for seconds.
REFUSALS = 3
LIFETIME = 3600
# The mark in memory is the name of a process, which no file could bring back.
WRITE = "echo {0} > ~/mark; pkill -x sleep; (exec -a {0} sleep 3600) &>/dev/null &"
WAIT_FOR_WRITE = " until [[ $(pgrep -xa sleep) == $!' {0} 3600' ]]; do :; done"
READ = "echo $(cat ~/mark 2>/dev/null),$(pgrep -xa sleep | cut -d' ' -f2)"

picks = st.integers(0, 11)
faults = st.sampled_from((None,) * 10 + FAULTS)
mostly_true = st.sampled_from((True, True, True, False))


@dataclass(frozen=True)
class State:
    disk: str = ""
    memory: str = ""
    paused: bool = False

    def saved(self, memory=True):
        return State(self.disk, self.memory if memory else "")


def pick(among, number):
    return list(among)[number % len(among)]


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, node, run, seen):
        super().__init__()
        self.node, self.run, self.seen = node, run, seen
        self.model = {}
        self.snapshots = {"base": State()}
        self.marks = (f"mark{number}" for number in itertools.count())

    def attempt(self, fault, method, *arguments, places=0, **options):
        """The result, or None after a failure that was due."""
        with self.node.failing(fault):
            try:
                result = self.run(
                    getattr(self.node.sandboxes, method)(ADMIN, *arguments, **options)
                )
            except InjectedError:
                self.seen[f"failed {method}"] += 1
                return None
            except CapacityError:
                assert not self.has_room(places) or fault
                self.seen["refused"] += 1
                return None
        self.seen[method] += 1
        return result

    def has_room(self, places):
        """Frozen sandboxes make way, unless a failure has left them with a problem."""
        staying = [
            each
            for each in self.node.sandboxes.local()
            if not each.pause or (each.pause.tier == Tier.FROZEN and each.pause.problem)
        ]
        return len(staying) + places <= PLACES

    def make_room(self, places, keeping=None):
        """Once enough refusals have been seen."""
        while self.seen["refused"] >= REFUSALS and not self.has_room(places):
            name = next(name for name in self.model if name != keeping)
            self.run(self.node.sandboxes.kill(ADMIN, name))
            del self.model[name]

    async def shell(self, sandbox_id, script):
        running = await self.node.sandboxes.enter(sandbox_id)
        output = b""
        with closing(await running.processes.start(Command(["bash", "-c", script]))) as reader:
            while not isinstance(event := await reader.read(), Exit):
                output += event.data
        return output.decode().strip()

    def some(self):
        return bool(self.model)

    def with_state(self, paused):
        return [name for name, state in self.model.items() if state.paused == paused]

    @initialize()
    def begin(self):
        self.create(0, None)
        self.write(0)

    @rule(origin=picks, fault=faults)
    def create(self, origin, fault):
        name = pick(self.snapshots, origin)
        self.make_room(1)
        if sandbox := self.attempt(fault, "create", SandboxRequest(name, LIFETIME), places=1):
            self.model[sandbox.id] = self.snapshots[name]

    @precondition(lambda self: self.with_state(paused=False))
    @rule(number=picks)
    def write(self, number):
        name, mark = pick(self.with_state(paused=False), number), next(self.marks)
        self.run(self.shell(name, (WRITE + WAIT_FOR_WRITE).format(mark)))
        self.model[name] = State(mark, mark)

    @precondition(some)
    @rule(number=picks, memory=mostly_true, tier=st.sampled_from(Tier), fault=faults)
    def pause(self, number, memory, tier, fault):
        name = pick(self.model, number)
        state = self.model[name]
        changed = self.attempt(fault, "pause", name, memory=memory)
        assert changed in (None, not state.paused)
        if changed:
            self.model[name] = replace(state.saved(memory), paused=True)
        if not self.model[name].paused:
            with pytest.raises(ConflictError):
                self.attempt(None, "wait_for_tier", name, tier)
        elif sandbox := self.attempt(fault, "wait_for_tier", name, tier):
            assert sandbox.pause.tier.has_reached(tier)
            self.seen[tier] += 1

    @precondition(lambda self: self.with_state(paused=True))
    @rule(number=picks, memory=mostly_true, fault=faults)
    def resume(self, number, memory, fault):
        name = pick(self.with_state(paused=True), number)
        self.make_room(1, name)
        if result := self.attempt(fault, "resume", name, Resumption(LIFETIME, memory), places=1):
            assert result[1]
            self.model[name] = self.model[name].saved(memory)

    @precondition(some)
    @rule(number=picks, label=st.sampled_from("ab"), memory=mostly_true, fault=faults)
    def snapshot(self, number, label, memory, fault):
        name = pick(self.model, number)
        if self.attempt(fault, "snapshot", name, label, memory=memory):
            self.snapshots[label] = self.model[name].saved(memory)

    @precondition(lambda self: len(self.snapshots) > 1)
    @rule(number=picks)
    def delete_snapshot(self, number):
        name = pick(list(self.snapshots)[1:], number)
        self.run(self.node.templates.delete(ADMIN, name))
        del self.snapshots[name]

    @precondition(some)
    @rule(number=picks, count=st.integers(1, 3), fault=faults)
    def fork(self, number, count, fault):
        name = pick(self.model, number)
        self.make_room(count, name)
        if results := self.attempt(fault, "fork", name, count, LIFETIME):
            assert len(results) == count
            for child in results:
                if isinstance(child, Sandbox):
                    self.model[child.id] = self.model[name].saved()
                else:
                    assert fault or (isinstance(child, CapacityError) and not self.has_room(1))
                    self.seen["refused"] += isinstance(child, CapacityError)

    @precondition(some)
    @rule(number=picks, origin=picks, fault=faults)
    def rollback(self, number, origin, fault):
        name, snapshot = pick(self.model, number), pick(self.snapshots, origin)
        places = int(self.model[name].paused)
        self.make_room(places, name)
        if self.attempt(fault, "rollback", name, snapshot, places=places):
            self.model[name] = self.snapshots[snapshot]

    def operation(self, kind, name):
        sandboxes = self.node.sandboxes

        async def cycle():
            await sandboxes.pause(ADMIN, name)
            await sandboxes.wait_for_tier(ADMIN, name, Tier.STORE)
            await sandboxes.resume(ADMIN, name, Resumption(LIFETIME))

        if kind == "cycle":
            return cycle()
        if kind == "resume":
            return sandboxes.resume(ADMIN, name, Resumption(LIFETIME))
        return sandboxes.fork(ADMIN, name, 2, LIFETIME)

    @precondition(some)
    @rule(
        number=picks,
        kind=st.sampled_from(("cycle", "resume", "fork")),
        delay=st.sampled_from((0, 0.002, 0.02, 0.08)),
        by=st.sampled_from(("leaving", "kill", "resume", "restart")),
    )
    def interrupt(self, number, kind, delay, by):
        """It may or may not have happened, but memory and disk are whole either way."""
        name = pick(self.model, number)
        state = self.model[name]
        self.make_room(2 if kind == "fork" else 1, name)

        async def race():
            call = asyncio.create_task(self.operation(kind, name))
            await asyncio.sleep(delay)
            if by == "kill":
                await self.node.sandboxes.kill(ADMIN, name)
            elif by == "resume":
                with suppress(CapacityError):
                    await self.node.sandboxes.resume(ADMIN, name, Resumption(LIFETIME))
            else:
                call.cancel()
            if by == "restart":
                await self.node.stop()
                await self.node.start()
            with suppress(
                asyncio.CancelledError, SandboxNotFoundError, ConflictError, CapacityError
            ):
                return await call
            await self.node.sandboxes._lifecycle.operations.aclose(grace_seconds=60)
            return None

        results = self.run(race())
        self.seen[by] += 1
        for child in (results if kind == "fork" else None) or ():
            if isinstance(child, Sandbox):
                self.model[child.id] = state.saved()
        if by == "kill":
            del self.model[name]
        else:
            paused = bool(self.run(self.node.sandboxes.get(ADMIN, name)).pause)
            self.model[name] = replace(state, paused=paused)

    @invariant()
    def agrees_with_the_model(self):
        records = self.node.sandboxes.local()
        states = {name: "paused" if each.paused else "running" for name, each in self.model.items()}
        assert {record.id: record.state for record in records} == states
        assert sum(not r.pause or r.pause.tier == Tier.FROZEN for r in records) <= PLACES
        assert len({record.access_token for record in records}) == len(records)
        for name, state in self.model.items():
            if state.paused:
                with pytest.raises(SandboxPausedError):
                    self.run(self.node.sandboxes.enter(name))
            else:
                assert self.run(self.shell(name, READ)) == f"{state.disk},{state.memory}"

    def teardown(self):
        self.run(self.clear())

    async def clear(self):
        for record in self.node.sandboxes.local():
            await self.node.sandboxes.kill(ADMIN, record.id)
        for build in await self.node.templates.snapshots(ADMIN):
            await self.node.templates.delete(ADMIN, build.template.id)
        for _ in range(400):
            if not any((left := leaks.per_sandbox(self.node.home)).values()):
                return
            await asyncio.sleep(0.05)
        pytest.fail(f"left behind: {left}")


@pytest.fixture
def node_and_run():
    node = Node(
        sandboxes={"max_count": PLACES, "disk_mb": 256},
        pool={"max_total": 0},
        pause={"counted_seconds": 3600},  # or saves would meet faults meant for other calls
        snapshots={"collect_seconds": 0.2},
    )
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        try:
            runner.run(node.start())
            yield node, runner.run
        finally:
            runner.run(node.aclose())


@pytest.mark.timeout(900)
@pytest.mark.large
def test_the_lifecycle_follows_its_model(node_and_run, caplog):
    seen = Counter()
    options = settings(
        max_examples=int(os.environ.get("LIFECYCLE_EXAMPLES", "10")),
        stateful_step_count=30,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # real races do not repeat, so they cannot be shrunk
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(seed(3)(lambda: Lifecycle(*node_and_run, seen)), settings=options)
    print(seen)
    operations = {"create", "pause", "resume", "snapshot", "fork", "rollback"}
    assert seen.keys() >= {*operations, *Tier, "leaving", "kill", "restart"}
    assert seen["refused"] >= REFUSALS
    assert sum(count for name, count in seen.items() if name.startswith("failed")) >= 4
    assert not [record for record in caplog.records if record.exc_info]
