import asyncio
import os
import socket
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import pytest

from aenv_core.cluster.calls import NodeControl
from aenv_core.cluster.gateway.link import Link
from aenv_core.cluster.gateway.traffic import TrafficForwarder
from aenv_core.cluster.member.listener import NodeListener
from aenv_core.cluster.trust import member_credentials
from aenv_core.cluster.tunnels.encryptor import Encryptor
from aenv_core.cluster.wire import TICKET_BYTES, receive_exactly
from aenv_core.model.errors import UnsupportedError
from aenv_core.settings.cluster import ClusterSettings

SECRET = "a" * 64


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


def encryptor(secret=SECRET, *, server_side):
    settings = ClusterSettings(catalog_url="postgresql://unused/aenv", secret=secret)
    return Encryptor(member_credentials(settings), server_side=server_side)


async def tunnel(cleanup, gateways_secret):
    """Both ends, after their servers have gone."""
    ends = []
    for end, secret, is_node in zip(
        socket.socketpair(), (gateways_secret, SECRET), (False, True), strict=True
    ):
        with end, closing(encryptor(secret, server_side=is_node)) as each:
            ends.append(cleanup.enter_context(await each.wrap(end)))
    return ends


async def test_a_tunnel_carries_a_reply_after_its_request_has_ended(cleanup):
    gateway, node = await tunnel(cleanup, SECRET)
    loop, request = asyncio.get_running_loop(), os.urandom(1 << 20)
    reading = asyncio.create_task(receive_exactly(node, len(request) + 1))
    await loop.sock_sendall(gateway, request)
    gateway.shutdown(socket.SHUT_WR)
    assert await reading == request
    await loop.sock_sendall(node, b"last words")
    node.close()
    assert await receive_exactly(gateway, 100) == b"last words"


async def test_a_tunnel_from_another_cluster_carries_nothing(cleanup):
    gateway, node = await tunnel(cleanup, "b" * 64)
    with suppress(ConnectionError):
        gateway.send(b"let me in")
    assert await receive_exactly(node, 1) == b""


async def test_a_node_that_cannot_encrypt_is_still_reached_during_an_upgrade(cleanup, caplog):
    ticket, answer = os.urandom(TICKET_BYTES), os.urandom(TICKET_BYTES)
    heard = asyncio.get_running_loop().create_future()

    async def call(method, _):
        if method is not NodeControl.admit_plain_tunnel:
            raise UnsupportedError("node old lacks it")
        return ticket.hex(), answer.hex()

    class WebSocket(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            heard.set_result(data)
            self.transport.close()

    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    link = Link("old", f"127.0.0.1:{listener.getsockname()[1]}", None)
    node = SimpleNamespace(name="old", call=call, link=link)
    router = SimpleNamespace(run_on_node=lambda _id, _owner, work: work(node))
    rpc_server = SimpleNamespace(
        redeem=lambda given: asyncio.sleep(0, {ticket: answer}[given]),
        aclose=lambda: asyncio.sleep(0),
    )
    async with NodeListener(None, encryptor(server_side=True), rpc_server, WebSocket).serving(
        listener
    ):
        sandbox = await TrafficForwarder(router, encryptor(server_side=False)).tunnel("id")
        with await sandbox.dial(80) as connection:
            connection.send(b"GET / HTTP/1.1\r\n\r\n")
            assert await heard == b"GET / HTTP/1.1\r\n\r\n"
    assert "not encrypted" in caplog.text
