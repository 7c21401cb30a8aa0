"""Ends sandboxes that the host's disk can no longer hold.

Private disks are sparse, and together may promise more than the host has. A guest learns of a write
that the host refused only when it reads back, so its episode would go on, and score wrongly.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress

from aenv_core.sandboxes.instance import Instance
from aenv_core.snapshots.volume import Volume

_CHECK_SECONDS = 0.1
_LOWEST_FLOOR_MB = 16
_GROWING_BYTES = 1 << 20


def _sizes(instances: Collection[Instance]) -> dict[Instance, int]:
    sizes = {}
    for instance in instances:
        with suppress(FileNotFoundError):  # it has just ended
            sizes[instance] = instance.disk.stat().st_blocks * 512
    return sizes


async def guard_disk(volume: Volume, reserved_mb: int, live: Callable[[], list[Instance]]) -> None:
    """Below half the reserve, end the fastest writer, and all that have lost a write.

    Idle sandboxes stay, since the space may have gone to something else.
    """
    sizes: dict[Instance, int] = {}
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
        for instance, grown in growth.items():
            is_filling = instance is fastest and grown > _GROWING_BYTES
            if is_filling or await instance.machine.has_lost_writes():
                instance.lose("the host's disk has no space left")
