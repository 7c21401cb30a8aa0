"""The life of slots: recycling, restarts, several homes and teardown."""

import asyncio
import json
import os
import resource
import signal
import socket
import sys
from contextlib import AsyncExitStack, suppress
from ipaddress import IPv4Network
from pathlib import Path
from socket import SOCK_DGRAM

import pytest

from aenv_core.host.links import plug_veth
from aenv_core.host.mounts import current_mounts, unmount
from aenv_core.host.namespaces import entered_network
from aenv_core.model.errors import CapacityError, SetupError
from aenv_core.model.network import Egress
from aenv_core.network import forwarding_record, routes, service
from aenv_core.network.admin import probe_network, setup_network, teardown_network
from aenv_core.network.namespace_store import NamespaceStore
from aenv_core.settings.schema import Settings
from tests.support.network import PUBLIC

pytestmark = pytest.mark.timeout(120)

SETTINGS = Settings(network={"detect": False, "dns_servers": [PUBLIC]})
HOST_STATE = "ip -br addr; ip route; nft list ruleset; grep . /proc/sys/net/ipv4/conf/*/forwarding"


def range_of(address, prefix=18):
    return IPv4Network((address, prefix), strict=False)


async def once_there_is_room(acquire):
    while True:
        with suppress(CapacityError):  # the last free slot is still being made, or removed
            return await acquire()
        await asyncio.sleep(0.02)


async def acquire_again(network, wanted):
    while (slot := await network.acquire()).index != wanted.index:
        await network.release(slot)
        await asyncio.sleep(0.02)
    return slot


async def test_slots_work_with_more_descriptors_open_than_select_takes(world, serve, start_guest):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    peer = world.outside.listen(9, SOCK_DGRAM)
    async with AsyncExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        for _ in range(1100):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        network = await stack.enter_async_context(serve())
        guest = await start_guest(network)
        guest.listen(4000, SOCK_DGRAM).sendto(b"hello", (PUBLIC, 9))
        assert peer.recv(10) == b"hello"


@pytest.mark.parametrize("link_lingers", [False, True])
async def test_a_recycled_slot_is_as_new(world, serve, start_guest, link_lingers):
    async with serve() as network:
        first = await start_guest(network)
        await network.set_egress(first.slot, Egress(internet=False))
        if not link_lingers:
            first.close()
        await network.release(first.slot)
        await network.release(first.slot)

        second = world.stack()
        plug_veth(await acquire_again(network, first.slot), second.fd)
        world.outside.listen(80)
        assert second.reaches(PUBLIC, 80)


async def test_the_next_guest_at_an_address_gets_nothing_of_the_last_ones(
    world, serve, start_guest, monkeypatch
):
    monkeypatch.setattr(service, "_REFUSING_SECONDS", 0)
    peer = world.outside.listen(9, SOCK_DGRAM)
    async with serve() as network:
        first = await start_guest(network)
        first.listen(4000, SOCK_DGRAM).sendto(b"hello", (PUBLIC, 9))
        _, way_back = peer.recvfrom(10)
        assert (await network.traffic(first.slot, 0, saves_first=True))[0]
        first.close()
        await network.release(first.slot)
        while (slot := await network.acquire()).index != first.slot.index:
            await asyncio.sleep(0.05)

        plug_veth(slot, (second := world.stack()).fd)
        same_port = second.listen(4000, SOCK_DGRAM)
        peer.sendto(b"late", way_back)
        world.host.connect(slot.address, 4000, SOCK_DGRAM).send(b"new")
        assert same_port.recv(10) == b"new"
        assert await network.traffic(slot, 0, saves_first=True) == (None, 0)


async def test_a_connection_to_the_last_guest_is_reset_unseen(world, serve, start_guest):
    async with serve() as network:
        first = await start_guest(network)
        first.listen(80)
        stale = world.host.connect(first.slot.address, 80)
        await network.release(first.slot)
        second = world.stack()
        plug_veth(await acquire_again(network, first.slot), second.fd)
        stale.send(b"secret")
        with pytest.raises(ConnectionResetError):
            stale.recv(10)
        [link] = json.loads(second.run("ip -json -stats link show eth0"))
        assert link["stats64"]["rx"]["packets"] == 0


async def test_dialling_a_dead_sandbox_fails_at_once(world, serve):
    async with serve() as network:
        slot = await network.acquire()
        assert not world.host.reaches(slot.address, 80)
        assert not world.host.reaches(range_of(slot.address)[9999], 80)


async def test_a_burst_adds_no_mounts_and_shrinks_again(world, home, serve):
    def mounts():
        return [mount for mount in current_mounts() if mount.point.is_relative_to(home.home)]

    async with serve() as network:
        before = mounts()
        burst = await asyncio.gather(*(network.acquire() for _ in range(100)))
        assert len({slot.address for slot in burst}) == 100
        assert mounts() == before
        for slot in burst:
            await network.release(slot)
        while world.host.run("ip -br link").count("aenv") > 70:
            await asyncio.sleep(0.2)


async def test_an_abandoned_acquire_loses_no_slot(serve):
    async with serve() as network:
        abandoned = [asyncio.create_task(network.acquire()) for _ in range(8)]
        await asyncio.sleep(0)
        for task in abandoned:
            task.cancel()
        indexes = {(await network.acquire()).index for _ in range(40)}
        assert indexes >= set(range(2, 10))


CRASHING_SERVER = """
import asyncio, os, pathlib, signal, sys
from aenv_core.host.links import plug_veth
from aenv_core.interfaces.provider import Host
from aenv_core.model.network import Egress
from aenv_core.network.service import open_network
from aenv_core.settings.schema import Settings

async def main(home, instance, *guests):
    host = Host(pathlib.Path(home), None, instance, None)
    async with open_network(Settings(network={"detect": False}), host, "seed", None) as network:
        await network.recover([])
        for guest, internet in zip(guests, (True, False)):
            slot = await network.acquire()
            plug_veth(slot, int(guest))
            await network.set_egress(slot, Egress(internet))
            print(slot.index, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

asyncio.run(main(*sys.argv[1:]))
"""


async def test_slots_survive_a_kill_and_take_new_settings(world, home, serve):
    online, offline = world.stack(), world.stack()
    fds = [online.fd, offline.fd]
    arguments = ["-c", CRASHING_SERVER, home.home, home.instance, *map(str, fds)]
    server = await asyncio.create_subprocess_exec(
        sys.executable, *arguments, pass_fds=fds, stdout=asyncio.subprocess.PIPE
    )
    indexes = [int(word) for word in (await server.communicate())[0].split()]
    assert server.returncode == -signal.SIGKILL
    world.outside.listen(80)
    assert online.reaches(PUBLIC, 80)
    assert not online.reaches("10.1.2.3", 80)

    changed = {"allowed_private_ranges": ["10.1.2.3/32"], "address_pools": ["172.20.0.0/16"]}
    async with serve(in_use=indexes, **changed) as network:
        assert sorted(network.recovered) == sorted(indexes)
        assert online.reaches("10.1.2.3", 80)
        assert not offline.reaches(PUBLIC, 80)
        adopted = network.recovered[indexes[1]]
        offline.listen(80)
        assert world.host.reaches(adopted.address, 80)
        await network.set_egress(adopted, Egress())
        assert offline.reaches(PUBLIC, 80)
        assert not {(await network.acquire()).index for _ in range(10)} & set(indexes)

    async with serve(**changed) as network:
        assert str((await network.acquire()).address).startswith("172.20.")
        assert world.host.run("ip route").count("unreachable") == 1


async def test_after_a_reboot_no_slot_is_recovered(world, home, serve, start_guest):
    async with serve() as network:
        lost = await network.acquire()
    # Files stay, and all that the kernel held is gone.
    unmount(home.home / "network")
    world.host.run("nft flush ruleset; ip route flush type unreachable")
    world.outside.listen(80)
    async with serve(in_use=[lost.index]) as network:
        assert network.recovered == {}
        assert (await start_guest(network)).reaches(PUBLIC, 80)


async def test_homes_that_start_together_get_ranges_of_their_own(world, serve, make_home):
    world.host.run(f"ip route add 10.208.64.0/24 via {PUBLIC}")
    pool = {"address_pools": ["10.208.0.0/16"]}
    async with AsyncExitStack() as stack:
        starts = [stack.enter_async_context(serve(make_home(), **pool)) for _ in range(3)]
        slots = [await network.acquire() for network in await asyncio.gather(*starts)]
        ranges = {str(range_of(slot.address)) for slot in slots}
        assert ranges == {"10.208.0.0/18", "10.208.128.0/18", "10.208.192.0/18"}
        with pytest.raises(SetupError, match=r"network\.address_pools"):
            await stack.enter_async_context(serve(make_home(), **pool))


async def test_the_highest_slots_work_run_out_and_survive_a_restart(world, serve, start_guest):
    world.outside.listen(80)
    async with serve(in_use=range(20477), max_count=16384) as network:
        guests = [await once_there_is_room(lambda: start_guest(network)) for _ in range(3)]
        with pytest.raises(CapacityError):
            await network.acquire()
    slots = {guest.slot.index: guest.slot.address for guest in guests}
    assert sorted(slots) == [20477, 20478, 20479]
    async with serve(in_use=slots) as network:
        assert {index: slot.address for index, slot in network.recovered.items()} == slots
        for guest in guests:
            guest.listen(80)
            assert guest.reaches(PUBLIC, 80)
            assert world.host.reaches(guest.slot.address, 80)
        assert not guests[0].reaches(guests[1].slot.address, 80)


async def test_a_range_widens_only_once_no_sandbox_has_it(world, serve, start_guest, caplog):
    world.outside.listen(80)
    async with serve(address_pools=["10.208.64.0/18"]) as network:  # the upper half of a /17
        guest = await start_guest(network)
    wider = {"address_pools": ["10.208.64.0/18", "10.208.0.0/17"], "max_count": 16384}
    async with serve(in_use=[guest.slot.index], **wider) as network:
        assert network.recovered[guest.slot.index].address == guest.slot.address
        assert guest.reaches(PUBLIC, 80)
        assert "10.208.64.0/18, which may be too small" in caplog.text
    async with serve(**wider) as network:
        assert str(range_of((await network.acquire()).address)) == "10.208.0.0/18"
        claims = [line for line in world.host.run("ip route").splitlines() if "unreachable" in line]
        assert [claim.split()[1] for claim in claims] == ["10.208.0.0/17"]


async def test_a_link_that_goes_while_the_routes_are_read_takes_no_range(world, monkeypatch):
    world.host.run("ip link add going type veth && ip link set going up")
    world.host.run("ip route add 10.208.0.9 dev going")
    read_names = socket.if_nameindex

    def read_names_late():
        world.host.run("ip link delete going 2> /dev/null || true")
        return read_names()

    monkeypatch.setattr(socket, "if_nameindex", read_names_late)
    pool = IPv4Network("10.208.0.0/18")
    assert await asyncio.to_thread(routes.free_ranges, "1", [pool], [], 18) == [pool]


async def test_the_index_of_a_removed_slot_is_used_again(serve, monkeypatch):
    monkeypatch.setattr(service, "_MAX_READY", 0)
    monkeypatch.setattr(service, "_REFUSING_SECONDS", 0)
    async with serve(in_use=range(16382)) as network:
        await network.release(only := await once_there_is_room(network.acquire))
        again = await once_there_is_room(network.acquire)
        assert only.index == again.index == 16382


async def test_teardown_leaves_the_host_as_it_was(world, serve, start_guest, make_home):
    before = world.host.run(HOST_STATE)
    descriptors = len(os.listdir("/proc/self/fd"))
    first, second = make_home(), make_home()
    async with serve(first) as one:
        await one.acquire()
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    async with serve(second) as two:
        guest = await start_guest(two)

    await asyncio.to_thread(teardown_network, first)
    world.outside.listen(80)
    assert guest.reaches(PUBLIC, 80)
    await asyncio.to_thread(teardown_network, second)
    assert world.host.run(HOST_STATE) == before
    assert not [m for m in current_mounts() if m.point.is_relative_to(first.home.parent)]


async def test_the_namespace_store_holds_none_of_the_hosts_mounts(home, serve):
    async with serve() as network:
        await network.acquire()
        store = NamespaceStore(home.home / "network")
        table = store._inside(Path("thread-self/mountinfo").read_text)
        store.close()
    assert {line.split(" - ")[1].split()[0] for line in table.splitlines()} == {"tmpfs", "nsfs"}


def test_the_probe_and_set_up_change_nothing(world, home):
    before = world.host.run(HOST_STATE)
    assert {finding.level for finding in probe_network(SETTINGS, home)} == {"ok"}
    said = []
    setup_network(SETTINGS, home, said.append)
    assert any("forwarding on for wan" in line for line in said)
    assert world.host.run(HOST_STATE) == before


@pytest.mark.parametrize("restarts", [True, False])
async def test_opened_links_are_known_after_a_flush_with_no_server(world, home, serve, restarts):
    before = world.host.run(HOST_STATE)
    async with serve():
        pass
    world.host.run("nft flush ruleset")
    with entered_network(world.outside.fd):
        assert forwarding_record.recall() == set()
    if restarts:
        async with serve():
            assert '"wan"' in world.host.run("nft list set ip aenv_forwarding links")
    await asyncio.to_thread(teardown_network, home)
    assert world.host.run(HOST_STATE) == before
    assert forwarding_record.recall() == set()
