import asyncio

import pytest

from aenv_core.model.errors import UnavailableError
from aenv_core.sandboxes import lease as leases


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(leases, "now", lambda: clock[0])
    monkeypatch.setattr(leases, "_POLL_SECONDS", 0)
    clock = [0]
    return clock


def test_it_lapses_well_before_its_node_can_be_lost_and_at_any_doubt(clock):
    lease = leases.Lease(2, 60)
    clock[0] = 29
    lease.require()
    lease.renew(asked_at=5)  # a slow heartbeat counts from its start
    clock[0] = 36
    with pytest.raises(UnavailableError):
        lease.require()
    lease.renew(asked_at=36)
    lease.note_uncertain_write()
    with pytest.raises(UnavailableError):
        lease.require()


async def test_after_an_outage_callers_get_as_long_to_renew_their_timeouts(clock):
    lease, clock[0] = leases.Lease(2, 60), 20
    waiting = asyncio.create_task(lease.until_steady())
    while not waiting.done():
        lease.renew(clock[0])
        for _ in range(3):
            await asyncio.sleep(0)
        clock[0] += 1
    assert clock[0] == 41
