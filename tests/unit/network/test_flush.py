"""Without the host's table, and with no server to put it back, a sandbox reaches nothing."""

import select
from socket import SOCK_DGRAM

import pytest

from aenv_core.host.namespaces import entered_network
from aenv_core.model.network import Egress
from aenv_core.network import nftables
from tests.support.network import HOST, MTU, PRIVATE, PUBLIC


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
async def test_a_flush_closes_the_network(world, serve, start_guest, is_from_an_earlier_release):
    on_host, outside = world.host.listen(9, SOCK_DGRAM), world.outside.listen(9, SOCK_DGRAM)
    async with serve() as network:
        guest = await start_guest(network)
        guest.listen(80)
        host_end = world.host.connect(guest.slot.address, 80).getsockname()[0]
        if is_from_an_earlier_release:
            with guest.slot.namespace.open() as slot, entered_network(slot.fileno()):
                nftables.run("flush chain ip aenv invalid_source")
                nftables.run("delete chain ip aenv invalid_source")
    index = guest.slot.index
    if is_from_an_earlier_release:
        async with serve(in_use=[index]) as network:
            await network.set_egress(network.recovered[index], Egress())

    world.host.run("nft flush ruleset")
    for address in (HOST, host_end, PUBLIC, *PRIVATE):
        guest.connect(address, 9, SOCK_DGRAM).send(b"unguarded")
    assert world.host.reaches(guest.slot.address, 80)
    assert select.select([on_host, outside], [], [], 0.3)[0] == []

    async with serve(in_use=[index]):
        fragmented = bytes(range(256)) * (MTU // 64)
        guest.connect(PUBLIC, 9, SOCK_DGRAM).send(fragmented)
        assert outside.recv(1 << 16) == fragmented
