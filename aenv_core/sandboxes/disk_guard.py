"""Ends sandboxes that the host's disk can no longer hold.

Private disks are sparse, and together may promise more than the host has. A guest learns of a write
that the host refused only when it reads back, so its episode would go on, and score wrongly.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from aenv_core.host.tasks import Tasks
from aenv_core.model.record import Ending
from aenv_core.sandboxes.instance import Instance
from aenv_core.snapshots.volume import Volume

_CAUSE = "the host's disk has no space left"
_CHECK_SECONDS = 0.1
_LOWEST_FLOOR_MB = 16
_GROWING_BYTES = 1 << 20


def _sizes(instances: Collection[Instance]) -> dict[Instance, int]:
    sizes = {}
    for instance in instances:
        with suppress(FileNotFoundError):  # it has just ended
            sizes[instance] = instance.disk.stat().st_blocks * 512
    return sizes


async def guard_disk(
    volume: Volume, reserved_mb: int, live: Callable[[], list[Instance]], tasks: Tasks
) -> None:
    """Below half the reserve, end the fastest writer, and all that have lost a write.

    Idle sandboxes stay, since the space may have gone to something else.
    """
    sizes: dict[Instance, int] = {}
    asking: dict[Instance, asyncio.Task[None]] = {}
    while True:
        await asyncio.sleep(_CHECK_SECONDS)
        free_mb = volume.free_mb()
        if free_mb > max(reserved_mb, _LOWEST_FLOOR_MB):
            sizes = {}
            continue
        earlier, sizes = sizes, await asyncio.to_thread(_sizes, live())
        if free_mb > max(reserved_mb // 2, _LOWEST_FLOOR_MB):
            continue
        growth = {each: size - earlier.get(each, size) for each, size in sizes.items()}
        fastest = max(growth, key=growth.__getitem__, default=None)
        if fastest and growth[fastest] > _GROWING_BYTES:
            fastest.lose(_CAUSE, Ending.HOST_DISK_FULL)
        asking = {instance: task for instance, task in asking.items() if not task.done()}
        for instance in growth.keys() - asking.keys():  # a guest may be slow to answer
            asking[instance] = tasks.spawn(_end_if_harmed(instance))


async def _end_if_harmed(instance: Instance) -> None:
    if await instance.machine.has_lost_writes():
        instance.lose(_CAUSE, Ending.HOST_DISK_FULL)
