"""Kills the server at random points under load. CRASHES says how often, and CRASH_SEED where."""

import asyncio
import os
import random
import secrets
import shlex
import time
from collections import Counter
from contextlib import ExitStack, aclosing, suppress
from functools import partial

import pytest

from aenv_core.host.cgroups import Cgroup
from tests.support import leaks
from tests.support.client import NO_POOL
from tests.support.envd import wait_until
from tests.support.episodes import LIFETIME, Handle, Trainer
from tests.support.server import AENV, Server
from tests.support.tiny import environment_image, give_base
from tests.support.workers import kill_worker, supervisor_pid, worker_pids

CRASHES = int(os.environ.get("CRASHES", "10"))
SEED = int(os.environ.get("CRASH_SEED", "1"))
SETTINGS = {
    "AENV_BACKENDS__VMM": "container",
    "AENV_PAUSE__FROZEN_SECONDS": "0.5",
    "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "0.2",
    "AENV_SNAPSHOTS__COLLECT_SECONDS": "0.5",
}
MOST_KEPT = 12
# Only a restore keeps both the process and the file in memory.
MARK = 'echo "$0" | tee /tmp/word > /dev/shm/word; sleep 9999 > /dev/null 2>&1 &'
READ_MARK = "pidof sleep > /dev/null && cat /tmp/word /dev/shm/word"


@pytest.fixture
def unit():
    """The server's own cgroup, as a service manager gives it one."""
    parent = Cgroup(f"aenv-test-{secrets.token_hex(4)}")
    parent.child("server").create()
    yield parent.child("server")
    parent.remove()


@pytest.fixture(params=[pytest.param(1, marks=pytest.mark.large), 3], ids="workers={}".format)
def crashing(unit, request):
    server = Server(SETTINGS | NO_POOL | {"AENV_WORKERS": str(request.param)})
    joins = "".join(f"echo 0 > {shlex.quote(file)} && " for file in unit.join_files)
    server.command = "sh", "-c", f'{joins} exec "$@"', "sh", AENV
    with ExitStack() as stack:
        stack.callback(server.close)
        give_base(server, environment_image())
        server.start()
        yield server
        print(*(line for line in server.log().splitlines() if "INFO" not in line), sep="\n")
    assert leaks.remains(server.home) == []


class Storm:
    """Each player goes on through the crashes, and repeats only a call that got no reply."""

    def __init__(self, server, unit):
        self.server, self.unit = server, unit
        self.done = Counter()
        self.acknowledged = []
        self.sessions = []
        self.kept = []
        """Checks of acknowledged things, which wait for a crash."""
        self.due = asyncio.Queue()
        self.is_up = asyncio.Event()
        self.is_up.set()
        self.is_over = asyncio.Event()

    def trainer(self):
        async def on_cut():
            self.done["calls cut"] += 1
            await asyncio.sleep(0.01)
            await self.is_up.wait()

        return aclosing(Trainer(self.server.url, self.server.api_key, on_cut=on_cut, patience=6))

    async def crash(self, chance):
        for number in range(CRASHES):
            await asyncio.sleep(chance.uniform(0.1, 1.5))
            if others := range(1, int(self.server.settings["AENV_WORKERS"])):
                await asyncio.to_thread(kill_worker, self.server, chance.choice(others))
                self.done["kills of a worker"] += 1
                await asyncio.sleep(chance.uniform(0.1, 1.5))
            self.is_up.clear()
            await asyncio.to_thread(self.kill, whole_cgroup=number % 2)
            for session in self.sessions:
                assert await session.ask("step", command=f"echo {number}") == str(number)
            # The last server has no pool, so that all that it holds in the end is a leak.
            self.server.settings["AENV_POOL__MAX_TOTAL"] = "0" if number == CRASHES - 1 else "2"
            if number % 5 == 2:
                await asyncio.to_thread(self.cut_recovery, chance.uniform(0, 0.3), number % 2)
            await asyncio.to_thread(self.server.start)
            self.is_up.set()
            while self.kept:
                self.due.put_nowait(self.kept.pop())
        self.is_over.set()
        self.due.put_nowait(None)

    def kill(self, whole_cgroup):
        self.done["kills of its cgroup" if whole_cgroup else "kills of the server"] += 1
        while whole_cgroup and self.unit.processes():
            self.unit.kill()
        self.server.kill()

    def cut_recovery(self, delay, whole_cgroup):
        starts = self.server.log().count("Sandboxes run on")
        self.server.start(wait=False)
        wait_until(lambda: self.server.log().count("Sandboxes run on") > starts, 120)
        time.sleep(delay)
        self.kill(whole_cgroup)

    async def play(self, chance):
        async with self.trainer() as trainer:
            while not self.is_over.is_set():
                solves = chance.random() < 0.5
                steps = [(f"sleep {chance.uniform(0, 0.6):.2f}; echo awake", "awake")]
                reward, record = await trainer.episode("base", "storm", solves=solves, steps=steps)
                assert (reward, record["ending"]) == (solves, "killed")
                self.done["episodes"] += 1

    async def hold_a_socket(self, is_open, chance=None):
        """Through every crash. With `chance`, its sandbox is saved again and again."""
        async with self.trainer() as trainer:
            sandbox, word = await self.marked(trainer)
            await trainer.launch(sandbox)
            async with trainer.session(sandbox) as session:
                await session.ask("reset", word=word)
                if not chance:  # a crash during a save leaves it frozen until the next server
                    self.sessions.append(session)
                is_open.set()
                while chance and not self.is_over.is_set():
                    await chance.choice([self.snapshot, self.fork])(trainer, sandbox, word)
                    assert await session.ask("step", command="cat question") == word
                    await asyncio.sleep(chance.uniform(0, 1))
                await self.is_over.wait()
                await session.ask("step", command="tr a-z A-Z < question > answer")
                assert await session.ask("evaluate") == 1
            await self.check_sandbox(sandbox, word, trainer)

    async def branch(self, chance):
        changes = self.pause, self.pause_to_disk, self.snapshot, self.fork, self.roll_back
        async with self.trainer() as trainer:
            while not self.is_over.is_set():
                sandbox, word = await self.marked(trainer)
                for change in chance.sample(changes, 2):
                    await self.resume(trainer, sandbox, word)
                    await change(trainer, sandbox, word)
                await self.keep(trainer, self.check_sandbox, sandbox, word)

    async def check_what_is_due(self):
        async with self.trainer() as trainer:
            while check := await self.due.get():
                await check(trainer)
                self.done["checks after a crash"] += 1

    async def keep(self, trainer, check, *arguments):
        if len(self.kept) + self.due.qsize() < MOST_KEPT and not self.is_over.is_set():
            self.kept.append(partial(check, *arguments))
        else:
            await check(*arguments, trainer)

    async def marked(self, trainer):
        sandbox, word = await trainer.create("base"), secrets.token_hex(8)
        self.acknowledged.append(sandbox)
        await trainer.run(sandbox, MARK, word)
        return sandbox, word

    async def resume(self, trainer, sandbox, word):
        await trainer.call("POST", f"/v2/sandboxes/{sandbox.id}/connect", timeout=LIFETIME)
        assert (await trainer.run(sandbox, READ_MARK)).split() == [word, word]

    async def pause(self, trainer, sandbox, word):
        await trainer.call("POST", f"/sandboxes/{sandbox.id}/pause", if_done=[409])
        assert (await trainer.call("GET", f"/sandboxes/{sandbox.id}"))["state"] == "paused"
        self.done["pauses"] += 1

    async def pause_to_disk(self, trainer, sandbox, word):
        await self.pause(trainer, sandbox, word)
        await trainer.call("POST", f"/aenv/v1/sandboxes/{sandbox.id}/wait", tier="local")

    async def take_snapshot(self, trainer, sandbox):
        name = f"saved-{secrets.token_hex(8)}"  # so that a repeat replaces it
        await trainer.call("POST", f"/sandboxes/{sandbox.id}/snapshots", name=name)
        self.done["snapshots"] += 1
        return name

    async def snapshot(self, trainer, sandbox, word):
        name = await self.take_snapshot(trainer, sandbox)
        await self.keep(trainer, self.check_snapshot, name, word)

    async def fork(self, trainer, sandbox, word):
        path = f"/sandboxes/{sandbox.id}/fork"
        for result in await trainer.call("POST", path, count=2, timeout=LIFETIME):
            assert not result.get("error"), result
            self.acknowledged.append(child := Handle.of(result["sandbox"]))
            await self.keep(trainer, self.check_sandbox, child, word)
        self.done["forks"] += 1

    async def roll_back(self, trainer, sandbox, word):
        name = await self.take_snapshot(trainer, sandbox)
        await trainer.run(sandbox, MARK, "spoilt")
        await trainer.call("POST", f"/aenv/v1/sandboxes/{sandbox.id}/rollback", snapshotID=name)
        await trainer.call("DELETE", f"/templates/{name}", if_done=[404])
        self.done["rollbacks"] += 1

    async def check_sandbox(self, sandbox, word, trainer):
        await self.resume(trainer, sandbox, word)
        await trainer.kill(sandbox)

    async def check_snapshot(self, name, word, trainer):
        self.acknowledged.append(sandbox := await trainer.create(name))
        await self.check_sandbox(sandbox, word, trainer)
        await trainer.call("DELETE", f"/templates/{name}", if_done=[404])

    async def run(self):
        def chance(player):
            return random.Random(f"{SEED} {player}")

        async with asyncio.TaskGroup() as group:
            for saves in (None, chance("holder")):
                group.create_task(self.hold_a_socket(is_open := asyncio.Event(), saves))
                await is_open.wait()
            for number in range(3):
                group.create_task(self.play(chance(f"player {number}")))
            for number in range(2):
                group.create_task(self.branch(chance(f"brancher {number}")))
            group.create_task(self.check_what_is_due())
            await self.crash(chance("killer"))


@pytest.mark.timeout(300 + 30 * CRASHES)
async def test_crashes_under_load_drop_no_socket_lose_nothing_and_leak_nothing(crashing, unit):
    home, storm = crashing.home, Storm(crashing, unit)
    wait_until(lambda: list(home.glob("store/manifests/*")), 120)
    wait_until(lambda: not any(leaks.per_sandbox(home).values()))
    baseline = leaks.holdings(home)
    try:
        await storm.run()
    finally:
        print(dict(storm.done))
    assert storm.done["calls cut"] >= CRASHES
    assert min(storm.done["episodes"], storm.done["checks after a crash"]) > 0

    async with storm.trainer() as trainer:
        known = {sandbox.id for sandbox in storm.acknowledged}
        for listed in await trainer.call("GET", "/v2/sandboxes?limit=1000"):
            name = listed["sandboxID"]
            assert name not in known  # so the reply to its create or fork was cut off
            reply = await trainer.call("POST", f"/v2/sandboxes/{name}/connect", timeout=LIFETIME)
            assert await trainer.run(Handle.of(reply), "echo ok") == "ok"
            await trainer.kill(Handle.of(reply))
        for sandbox in storm.acknowledged:
            assert (await trainer.record(sandbox))["ending"] == "killed"
        tasks = await trainer.call("GET", "/aenv/v1/records/summary")
        assert {problem for task in tasks for problem in task["problems"]} == {"server_restarted"}

    with suppress(AssertionError):
        wait_until(lambda: leaks.holdings(home) == baseline)
    assert leaks.holdings(home) == baseline, [p for p in home.glob("store/**/*") if p.is_file()]
    own = {supervisor_pid(crashing), *worker_pids(crashing).values()} - {None}
    assert set(unit.processes()) == own
    assert "Traceback" not in crashing.log()
