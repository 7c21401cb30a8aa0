import asyncio
import secrets
from contextlib import asynccontextmanager

import pytest

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.links import plug_veth
from aenv_core.interfaces.provider import Host
from aenv_core.network.admin import teardown_network
from aenv_core.network.service import open_network
from aenv_core.settings.schema import Settings
from tests.support.network import isolated_world


@pytest.fixture
def world():
    with isolated_world() as world:
        yield world


@pytest.fixture
def make_home(world, tmp_path):
    homes = []

    def make():
        instance = secrets.token_hex(4)
        homes.append(Host(tmp_path / instance, tmp_path, instance, tmp_path / "agent"))
        return homes[-1]

    yield make
    for home in homes:
        teardown_network(home)
        Cgroup.of_home(home.instance).remove()


@pytest.fixture
def home(make_home):
    return make_home()


@pytest.fixture
def serve(home):
    @asynccontextmanager
    async def serve(home=home, in_use=(), packages=None, max_count=1024, **network):
        settings = Settings(
            network={"detect": False, **network},
            packages=packages or {},
            sandboxes={"max_count": max_count},
        )
        async with open_network(settings, home, "seed", None) as network:
            network.recovered = await network.recover(in_use)
            yield network

    return serve


@pytest.fixture
def start_guest(world):
    async def start(network):
        guest = world.stack()
        guest.slot = await network.acquire()
        await asyncio.to_thread(plug_veth, guest.slot, guest.fd)
        return guest

    return start
