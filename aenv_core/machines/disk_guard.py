"""Keeps the host's disk from filling, and as a last resort ends the sandbox that holds the most.

Private disks are sparse, and together may promise more than the host has. A guest learns of a write
that the host refused only when it reads back, so its episode would go on, and score wrongly.
"""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial

from aenv_core.flights import SingleFlight
from aenv_core.host.tasks import Tasks
from aenv_core.machines.disk_space import allocated_bytes, disk_stats, unshared_bytes
from aenv_core.machines.instance import Instance
from aenv_core.machines.trimming import Trimmer
from aenv_core.model.record import Ending
from aenv_core.peers.calls import Peers
from aenv_core.snapshots.volume import Volume

_CAUSE = "the host's disk has no space left"
_CHECK_SECONDS = 0.1
_LOWEST_FLOOR_MB = 16
_GROWING_MB = 1
_WORTH_ENDING_MB = 16
_WORTH_RELEASING_MB = 64
_TRIM_SECONDS = 2
_RETURN_SECONDS = 15

_Stats = Mapping[Instance, os.stat_result]


def _largest(stats: _Stats) -> tuple[Instance | None, int]:
    """The instance whose end would free the most, and how many MiB. Frozen ones are left out."""
    largest, most = None, _WORTH_ENDING_MB << 20
    for instance in sorted(stats, key=lambda each: stats[each].st_blocks, reverse=True):
        if allocated_bytes(stats[instance]) <= most:
            break
        if not instance.is_frozen and (size := unshared_bytes(instance.disk)) > most:
            largest, most = instance, size
    return largest, most >> 20


def _have_taken_space(earlier: _Stats, stats: _Stats, lost_mb: int) -> bool:
    """`lost_mb` is by how much the host's free space has shrunk meanwhile."""
    pairs = [(earlier[each], stat) for each, stat in stats.items() if each in earlier]
    growth = sum(max(allocated_bytes(new) - allocated_bytes(old), 0) for old, new in pairs)
    # Overwriting blocks that a snapshot shares takes space, and does not make the file larger.
    have_written = any(new.st_mtime_ns != old.st_mtime_ns for old, new in pairs)
    return growth >> 20 >= _GROWING_MB or (have_written and lost_mb > _GROWING_MB)


class _Guard:
    def __init__(
        self,
        volume: Volume,
        reserved_mb: int,
        live: Callable[[], list[Instance]],
        tasks: Tasks,
        peers: Peers,
    ) -> None:
        self._volume = volume
        self._peers = peers
        self._room_making: SingleFlight[None] = SingleFlight()
        peers.offer("disk.largest", self._largest_mb)
        peers.offer("disk.make_own_room", self._make_own_room)
        peers.offer("disk.make_room", partial(self._room_making.join, None, self._make_room))
        self._reserve_mb = max(reserved_mb, _LOWEST_FLOOR_MB)
        self._floor_mb = max(reserved_mb // 2, _LOWEST_FLOOR_MB)
        self._live = live
        self._tasks = tasks
        self.trimmer = Trimmer(live, tasks)

    async def keep_releasing(self) -> None:
        """A file system that is left alone takes up to 30 seconds to release what was deleted."""
        most_mb = 0
        while True:
            is_short = self.trimmer.is_urgent
            await asyncio.sleep(2 * _CHECK_SECONDS if is_short else 1)
            most_mb = max(most_mb, used_mb := self._volume.used_mb())
            if is_short or most_mb - used_mb > _WORTH_RELEASING_MB:
                most_mb = used_mb
                await asyncio.to_thread(self._volume.release_deleted, thorough=is_short)

    async def keep_watching(self) -> None:
        """Below half the reserve, make room, and end each sandbox that has lost a write.

        None ends for room while none takes more, since the space may have gone to something else.
        """
        earlier: _Stats = {}
        earlier_free_mb = 0
        making_room: asyncio.Task[None] | None = None
        asking: dict[Instance, asyncio.Task[None]] = {}
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            free_mb = self._volume.free_mb()
            self.trimmer.is_urgent = free_mb <= self._reserve_mb
            if not self.trimmer.is_urgent:
                earlier = {}
                continue
            stats = await asyncio.to_thread(disk_stats, self._live())
            if free_mb > self._floor_mb or not earlier or (making_room and not making_room.done()):
                earlier, earlier_free_mb = stats, free_mb
            elif _have_taken_space(earlier, stats, earlier_free_mb - free_mb):
                earlier, earlier_free_mb = stats, free_mb
                making_room = self._tasks.spawn(self._peers.on_main("disk.make_room"))
            if free_mb <= self._floor_mb:
                asking = {instance: task for instance, task in asking.items() if not task.done()}
                for instance in stats.keys() - asking.keys():  # a guest may be slow to answer
                    asking[instance] = self._tasks.spawn(_end_if_harmed(instance))

    async def _find_largest(self) -> tuple[Instance | None, int]:
        live = self._live()
        return await asyncio.to_thread(lambda: _largest(disk_stats(live)))

    async def _largest_mb(self) -> int:
        return (await self._find_largest())[1]

    async def _make_room(self) -> None:
        """The main worker leaves this to the worker with the largest disk, one at a time."""
        if sizes := await self._peers.ask_others("disk.largest"):
            sizes[0] = await self._largest_mb()
        await self._peers.call(max(sizes, key=sizes.__getitem__, default=0), "disk.make_own_room")

    async def _make_own_room(self) -> None:
        """Returns once the room is there, so that no second sandbox ends for the same shortage."""
        largest, size_mb = await self._find_largest()
        if not largest:
            return
        free_mb = self._volume.free_mb()
        await asyncio.wait([self._tasks.spawn(self.trimmer.trim(largest))], timeout=_TRIM_SECONDS)
        freed_mb = size_mb - (await asyncio.to_thread(unshared_bytes, largest.disk) >> 20)
        if freed_mb < _WORTH_ENDING_MB:
            if largest.is_frozen or self._volume.free_mb() > self._floor_mb:
                return
            largest.lose(_CAUSE, Ending.HOST_DISK_FULL)
            freed_mb = size_mb
        wanted_mb = min(free_mb + freed_mb // 2, self._floor_mb)
        for _ in range(round(_RETURN_SECONDS / _CHECK_SECONDS)):
            if self._volume.free_mb() > wanted_mb:
                return
            await asyncio.sleep(_CHECK_SECONDS)


async def _end_if_harmed(instance: Instance) -> None:
    if await instance.machine.has_lost_writes():
        instance.lose(_CAUSE, Ending.HOST_DISK_FULL)


def guard_disk(
    volume: Volume, reserved_mb: int, live: Callable[[], list[Instance]], tasks: Tasks, peers: Peers
) -> None:
    guard = _Guard(volume, reserved_mb, live, tasks, peers)
    tasks.spawn(guard.trimmer.run())
    tasks.spawn(guard.keep_watching())
    if peers.worker.is_main:
        tasks.spawn(guard.keep_releasing())
