"""Pause and resume in memory and on disk, beside runc's checkpoint and restore."""

import time
from collections.abc import Callable, Iterator
from operator import add

from benchmarks.bench import POOL_OFF, Bench, expect, in_turns, milliseconds
from benchmarks.checkpoints import LoadedPeer
from benchmarks.clients import PlainClient
from benchmarks.loaded import LOADED, ask, build_loaded
from benchmarks.report import Row

# Well short of the two seconds after which a pause is copied from the disk to the store.
_PAUSED_SECONDS = 0.3


def _after_a_moment(action: Callable[[], object]) -> float:
    time.sleep(_PAUSED_SECONDS)
    return milliseconds(action)


def pause(bench: Bench) -> Iterator[Row]:
    bench.restart(**POOL_OFF)
    build_loaded(bench)
    client = PlainClient(bench.server)
    client.create(LOADED)
    state = ask(client, "change")

    def pause_to_disk() -> None:
        client.pause()
        client.wait_for("local")

    def resume() -> None:
        client.connect()
        expect(ask(client), state)

    with LoadedPeer(bench) as peer:

        def restore_once() -> float:
            taken = _after_a_moment(peer.restore)
            peer.discard_checkpoint()
            return taken

        freezes, thaws, saves, loads, checkpoints, syncs, restores = in_turns(
            bench.count(20),
            lambda: bench.rested(client.pause),
            lambda: _after_a_moment(resume),
            lambda: bench.rested(pause_to_disk),
            lambda: _after_a_moment(resume),
            lambda: bench.rested(peer.checkpoint),
            lambda: milliseconds(peer.sync),
            restore_once,
        )
    client.kill()
    # The peer syncs where we do: not for a freeze, but before memory is released.
    synced = list(map(add, checkpoints, syncs))
    released = "Pause until the memory is released"
    yield Row("Pause, frozen", freezes, "`runc checkpoint`", checkpoints, "ms", 0.05)
    yield Row("Resume from frozen to a reply", thaws, "`runc restore`", restores, "ms", 0.05)
    yield Row(released, saves, "`runc checkpoint`, fsync", synced, "ms", 0.75)
    yield Row(released, saves, "`runc checkpoint`, unsynced", checkpoints, "ms")
    yield Row("Resume from local disk to a reply", loads, "`runc restore`", restores, "ms", 0.5)
