"""No sandbox can fill the host's table of tracked connections."""

from contextlib import suppress
from socket import SOCK_DGRAM

import pytest

from aenv_core.host.links import plug_veth
from aenv_core.network import rules
from tests.support.envd import wait_until
from tests.support.network import PUBLIC
from tests.unit.network.test_slots import acquire_again

LIMIT = 40


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(rules, "MAX_CONNECTIONS", LIMIT)


def tracked(world):
    return int(world.host.run("cat /proc/sys/net/netfilter/nf_conntrack_count"))


def flood(guest, ports):
    sender = guest.listen(0, SOCK_DGRAM)
    for port in ports:
        with suppress(OSError):
            sender.sendto(b"x", (PUBLIC, port))


async def test_a_sandbox_at_its_limit_is_refused_until_it_closes_some(world, serve, start_guest):
    listener = world.outside.listen(80)
    async with serve() as network:
        hog, neighbour = await start_guest(network), await start_guest(network)
        held = [(hog.connect(PUBLIC, 80), listener.accept()[0]) for _ in range(LIMIT)]
        assert not hog.reaches(PUBLIC, 80)
        flood(hog, range(1000, 2000))
        assert tracked(world) == LIMIT
        assert neighbour.reaches(PUBLIC, 80)
        held[0][0].sendall(b"still open")
        assert held[0][1].recv(100) == b"still open"
        for client, accepted in held:
            client.close()
            accepted.close()
        wait_until(lambda: hog.reaches(PUBLIC, 80))


async def test_one_stream_of_unanswered_packets_counts_once(world, serve, start_guest):
    listener = world.outside.listen(9, SOCK_DGRAM)
    async with serve() as network:
        sender = (await start_guest(network)).connect(PUBLIC, 9, SOCK_DGRAM)
        for _ in range(6000):
            sender.send(b"x")
            assert listener.recv(1) == b"x"


async def test_a_recycled_slot_does_not_count_its_last_guests_flood(world, serve, start_guest):
    world.outside.listen(80)
    async with serve() as network:
        first = await start_guest(network)
        flood(first, range(1000, 4000))
        await network.release(first.slot)
        second = world.stack()
        plug_veth(await acquire_again(network, first.slot), second.fd)
        assert second.reaches(PUBLIC, 80)
