from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from aenv_core.model.machine import Reading, Resources
from aenv_core.sandboxes import meter


@pytest.mark.parametrize(("cost", "is_due"), [(0.001, True), (0.4, False)])
async def test_a_busy_guest_that_is_slow_to_measure_gets_a_rest(monkeypatch, cost, is_due):
    clock = SimpleNamespace(now=100, monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(meter, "time", clock)

    async def measure():
        clock.now += cost
        return Reading(5, 1, 1, 1, 2)

    instance = SimpleNamespace(id="a", since=95, is_taken_over=False, measure=measure)
    measured = meter.Meter(AsyncMock())
    await measured.refresh(instance, Resources(1, 128, 64))
    clock.now += 5
    assert measured.is_due(5) == is_due
    await measured.refresh(instance, Resources(1, 128, 64))  # as when a client asks
    assert len(measured.samples()) == 2
    clock.now += 100
    assert measured.is_due(5)
