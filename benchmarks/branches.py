"""Warm templates, snapshots, forks and rollback, beside runc's checkpoint and restore."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import add

from benchmarks.bench import POOL_OFF, Bench, expect, in_turns, milliseconds
from benchmarks.checkpoints import LoadedPeer
from benchmarks.clients import Created, PlainClient
from benchmarks.loaded import LOADED, ask, build_loaded
from benchmarks.report import Row

_CHILDREN = 8


def _loaded_sandbox(bench: Bench) -> PlainClient:
    bench.restart(**POOL_OFF)
    build_loaded(bench)
    client = PlainClient(bench.server)
    client.create(LOADED)
    return client


def _restore(bench: Bench, peer: LoadedPeer) -> float:
    taken = bench.rested(peer.restore)
    peer.delete()
    return taken


def _warm_creates(bench: Bench, peer: LoadedPeer, started_by: str) -> Sequence[Sequence[float]]:
    client = PlainClient(bench.server)
    client.create(LOADED)  # the demand that fills the pool
    state = ask(client)
    client.kill()

    def create_and_ask() -> None:
        expect(client.create(LOADED).started_by, started_by)
        expect(ask(client), state)

    def ours() -> float:
        taken = bench.rested(create_and_ask)
        client.kill()
        return taken

    return in_turns(bench.count(20), ours, lambda: _restore(bench, peer))


def warm(bench: Bench) -> Iterator[Row]:
    build_loaded(bench)
    with LoadedPeer(bench) as peer:
        peer.checkpoint()
        measure = "Create from a warm template to a reply"
        ours, theirs = _warm_creates(bench, peer, "pool")
        yield Row(f"{measure}, pool filled", ours, "`runc restore`", theirs, "ms", 0.1)
        bench.restart(**POOL_OFF)
        ours, theirs = _warm_creates(bench, peer, "restore")
        yield Row(f"{measure}, pool off", ours, "`runc restore`", theirs, "ms")


def snapshot(bench: Bench) -> Iterator[Row]:
    client = _loaded_sandbox(bench)

    def ours() -> float:
        state, made = ask(client, "change"), list[str]()
        taken = bench.rested(lambda: made.append(client.snapshot()))
        expect(ask(client), state)
        client.delete_template(*made)
        return taken

    with LoadedPeer(bench) as peer:

        def sync() -> float:  # the peer syncs, since aenv's snapshot does
            taken = milliseconds(peer.sync)
            peer.discard_checkpoint()
            return taken

        snapshots, checkpoints, syncs = in_turns(
            bench.count(20),
            ours,
            lambda: bench.rested(lambda: peer.checkpoint(leave_running=True)),
            sync,
        )
    client.kill()
    measure, name = "Snapshot of a running sandbox", "`runc checkpoint --leave-running`"
    yield Row(measure, snapshots, f"{name}, fsync", list(map(add, checkpoints, syncs)), "ms", 0.6)
    yield Row(measure, snapshots, f"{name}, unsynced", checkpoints, "ms")


def fork(bench: Bench) -> Iterator[Row]:
    parent, other = _loaded_sandbox(bench), PlainClient(bench.server)
    children: list[Created] = []

    def fork_and_ask(state: str) -> None:
        children.extend(parent.fork(_CHILDREN))
        expect([ask(other.on(child)) for child in children], [state] * _CHILDREN)

    def ours() -> float:
        state = ask(parent, "change")
        taken = bench.rested(lambda: fork_and_ask(state))
        while children:
            other.on(children.pop()).kill()
        return taken

    with LoadedPeer(bench) as peer, ThreadPoolExecutor(_CHILDREN) as threads:

        def theirs(for_each: Callable[..., Iterable[object]]) -> float:
            def checkpoint_and_restore() -> None:
                peer.checkpoint(leave_running=True)  # unsynced, as our fork is
                list(for_each(lambda _: peer.restore(), range(_CHILDREN)))

            taken = bench.rested(checkpoint_and_restore)
            peer.delete(keep=1)
            peer.discard_checkpoint()
            return taken

        forks, in_turn, at_once = in_turns(
            bench.count(12), ours, lambda: theirs(map), lambda: theirs(threads.map)
        )
    parent.kill()
    measure = f"Fork into {_CHILDREN}, until all reply"
    name = f"`runc checkpoint`, {_CHILDREN} restores"
    yield Row(measure, forks, f"{name} in turn", in_turn, "ms", 0.4)
    yield Row(measure, forks, f"{name} at once", at_once, "ms", 0.4)


def rollback(bench: Bench) -> Iterator[Row]:
    client = _loaded_sandbox(bench)
    state, snapshot_id = ask(client, "change"), client.snapshot()

    def roll_back_and_ask() -> None:
        client.rollback(snapshot_id)
        expect(ask(client), state)

    def ours() -> float:
        ask(client, "change")
        return bench.rested(roll_back_and_ask)

    with LoadedPeer(bench) as peer:
        peer.checkpoint()
        rollbacks, restores = in_turns(bench.count(20), ours, lambda: _restore(bench, peer))
    client.kill()
    client.delete_template(snapshot_id)
    yield Row("Rollback to a reply", rollbacks, "`runc restore`", restores, "ms", 0.45)
