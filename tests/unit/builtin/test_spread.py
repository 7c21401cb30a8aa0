from dataclasses import replace

import pytest

from aenv_core.builtin.spread.backend import SpreadScheduler
from aenv_core.model.machine import Resources
from aenv_core.model.node import NodeReport, Placement

PLACEMENT = Placement(Resources(cpus=8, memory_mb=4096, disk_mb=10240), "vm", "snapshot")
IDLE = NodeReport("idle", "vm", 0, 100, 4, 8192, free_memory_mb=8000, free_disk_mb=1000)


@pytest.mark.parametrize(
    "lack",
    [
        {"vmm": "other"},
        {"sandboxes": 100},
        {"max_sandboxes": 0},
        {"free_memory_mb": 0},
        {"free_disk_mb": 0},
        {"memory_mb": 4095},
    ],
)
def test_a_node_that_cannot_take_it_is_dropped(lack):
    assert SpreadScheduler().rank(PLACEMENT, [replace(IDLE, id="unfit", **lack), IDLE]) == [IDLE]


def test_the_least_loaded_comes_first_by_slots_or_by_memory():
    busy = replace(IDLE, id="busy", sandboxes=50)
    big = replace(IDLE, id="big", sandboxes=60, max_sandboxes=600)
    tight = replace(IDLE, id="tight", sandboxes=1, free_memory_mb=100)
    assert SpreadScheduler().rank(PLACEMENT, [tight, busy, big, IDLE]) == [IDLE, big, busy, tight]
