"""Random histories on two nodes, with failing calls, cancellations and restarts."""

import asyncio
import json
import random
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import dataclass

import pytest

from aenv_core.model.errors import AenvError, DiskFullError
from aenv_core.model.snapshot import PRIVATE
from aenv_core.model.template import Build
from tests.unit.snapshots.depot import HEAP, PAGE, open_depot, scatter

NODES = ("one", "two")


@dataclass
class Saved:
    node: str
    snapshot: object
    contents: dict
    subject: object
    is_stored: bool = False


def mutate(randomness, data):
    at = randomness.randint(0, len(data) // PAGE) * PAGE
    size = randomness.randint(1, 300) * PAGE
    return randomness.choice(
        [
            lambda: scatter(randomness, data, randomness.randint(0, len(data) // PAGE)),
            lambda: scatter(randomness, data, len(data) // PAGE // 20),
            lambda: data[:at] + randomness.randbytes(size) + data[at:],
            lambda: data[:at] + bytes(size) + data[at:],
            lambda: data[:at] + b"x" * size + data[at:],
            lambda: data[at:] + data[:at],
            lambda: data[: randomness.randint(0, len(data))],
            lambda: data,
        ]
    )()[: 700 * PAGE]


class History:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        self.depots, self.stacks, self.saved = {}, {}, []
        self.failure_rate = 0

    async def restart(self, node):
        await self.stacks.setdefault(node, AsyncExitStack()).aclose()
        depot = await self.stacks[node].enter_async_context(open_depot(self.folder, node))
        self.depots[node], run = depot, depot.catalog.run

        async def unreliable(query, *arguments):
            # What the test itself records has to be certain.
            if query.__module__.rpartition(".")[2] not in ("sweep", "garbage", "stored"):
                return await run(query, *arguments)
            await self.maybe_fail()
            result = await run(query, *arguments)
            await self.maybe_fail()
            return result

        depot.store.hook, depot.catalog.run = self.maybe_fail, unreliable

    async def maybe_fail(self, *_):
        if self.random.random() < self.failure_rate:
            raise self.random.choice([DiskFullError("injected"), OSError(5, "injected")])

    async def save(self, node):
        depot, parent = self.depots[node], self.random.choice(self.saved or [None])
        old = parent.contents if parent else {HEAP: self.random.randbytes(400 * PAGE), PRIVATE: b""}
        contents = {role: mutate(self.random, data) for role, data in old.items()}
        with ExitStack() as held:
            snapshot = await depot.add(contents, *[parent.snapshot] if parent else [], held=held)
            subject = await self.random.choice([depot.name, depot.place])(snapshot)
        self.saved.append(Saved(node, snapshot, contents, subject))

    async def publish(self, node):
        waiting = [saved for saved in self.saved if saved.node == node and not saved.is_stored]
        for saved in self.random.sample(waiting, min(2, len(waiting))):
            with suppress(AenvError, TimeoutError):
                async with asyncio.timeout(self.random.choice([None, None, 0.005, 0.02])):
                    await self.depots[node].publisher.publish(saved.snapshot, saved.subject)
                saved.is_stored = True

    async def store_new(self, node):
        depot, contents = self.depots[node], {HEAP: self.random.randbytes(400 * PAGE)}
        with ExitStack() as held:
            subject = await depot.name(snapshot := await depot.add(contents, held=held))
        await depot.publisher.publish(snapshot, subject)
        self.saved.append(Saved(node, snapshot, contents, subject, is_stored=True))

    async def drop(self, node):
        if self.saved:
            depot, subject = self.depots[node], self.saved.pop(self.pick()).subject
            await (depot.delete if isinstance(subject, Build) else depot.kill)(subject)

    def pick(self):
        return self.random.randrange(len(self.saved))

    async def collect(self, node):
        with suppress(AenvError):
            await self.depots[node].collect()

    async def check(self):
        for saved in self.saved:
            reader = self.depots[self.random.choice(NODES) if saved.is_stored else saved.node]
            read = reader.read_from_store if saved.is_stored else reader.read
            with reader.snapshots.hold(saved.snapshot):
                assert await read(saved.snapshot) == saved.contents
        store = self.depots["one"].store
        manifests = [json.loads(path.read_text()) for path in store.blobs("manifests")]
        stored = {saved.snapshot.id for saved in self.saved if saved.is_stored}
        assert stored <= {manifest["snapshot"]["id"] for manifest in manifests}
        named = {file["id"] for m in manifests for file in m["snapshot"]["files"].values()}
        assert named <= {path.name for path in store.blobs("files")}


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.large) for n in range(2, 6))]
)
async def test_what_is_kept_stays_whole_and_all_else_goes(tmp_path, seed):
    history = History(tmp_path, seed)
    actions = [history.save, history.publish, history.collect] * 3 + [history.drop] * 2
    try:
        for node in NODES:
            await history.restart(node)
            await history.collect(node)
        for _ in range(25):
            history.failure_rate = history.random.choice([0, 0.02, 0.1])
            chosen = history.random.choices(actions, k=5)
            await asyncio.gather(*(action(history.random.choice(NODES)) for action in chosen))
            history.failure_rate = 0
            if history.random.random() < 0.15:
                await history.restart(history.random.choice(NODES))
            await history.check()
        # A history can end with nothing stored, and then the last check would prove little.
        await history.store_new("one")
        assert history.depots["one"].store.blobs("chunks")
        while history.saved:
            await history.drop("one")
        for node in NODES * 3:
            await history.depots[node].collect()
        assert [await depot.remains() for depot in history.depots.values()] == [[], []]
    finally:
        for stack in history.stacks.values():
            await stack.aclose()
