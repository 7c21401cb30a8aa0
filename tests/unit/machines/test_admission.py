from types import SimpleNamespace

import pytest

from aenv_core.builtin.spread import SpreadScheduler
from aenv_core.machines.admission import Admission, HostUse
from aenv_core.machines.node_load import Load
from aenv_core.model.errors import DiskFullError
from aenv_core.model.machine import Resources
from aenv_core.settings.workloads import SandboxSettings

TOTAL_MB = 10_000


@pytest.fixture
def host():
    return SimpleNamespace(available_mb=9000, pressure=0, disk_mb=3000)


def make(host, **settings):
    volume = SimpleNamespace(free_mb=lambda: host.disk_mb, total_mb=lambda: 10_000)
    memory = SimpleNamespace(
        sizes_mb=lambda: (TOTAL_MB, host.available_mb),
        pressure=lambda: host.pressure,
        runnable_per_cpu=lambda: 0,
    )
    return Admission(
        SandboxSettings(**settings),
        SpreadScheduler(),
        volume,
        memory,
        "node",
        "vmm",
    )


def refusal(node, load):
    return str(node.refusal(SimpleNamespace(id="a"), Resources(1, 1024, 64), load) or "")


def test_limits_may_add_up_to_the_overcommit_ratio(host):
    node = make(host, memory_overcommit=4)
    assert not refusal(node, Load(39, 4 * TOTAL_MB))
    assert "4 times the host's memory" in refusal(node, Load(40, 4 * TOTAL_MB + 1))


def test_real_use_counts_and_so_does_memory_on_its_way(host):
    node = make(host)
    host.available_mb = 1000
    assert not refusal(node, Load(1, 1024, incoming_mb=400))
    assert "no memory left" in refusal(node, Load(1, 1024, incoming_mb=500))


def test_pressure_counts_only_when_the_host_itself_is_short(host):
    node = make(host)
    host.pressure = 50
    assert (refusal(node, Load(1)), node.is_short_of_memory()) == ("", False)
    host.available_mb = 2000
    assert "pressure" in refusal(node, Load(1))
    assert node.is_short_of_memory()


def test_room_is_made_before_anything_is_refused(host):
    host.available_mb = 900
    assert (refusal(make(host), Load(1)), make(host).is_short_of_memory()) == ("", True)


def test_saves_under_way_share_the_free_disk(host):
    node = make(host)
    with node.writing(1500), pytest.raises(DiskFullError), node.writing(1500):
        pass
    with node.writing(1500):
        assert node.has_disk()


def test_the_real_host_can_be_read():
    total, available = HostUse().sizes_mb()
    assert 0 < available <= total
    assert 0 <= HostUse().pressure() <= 100
