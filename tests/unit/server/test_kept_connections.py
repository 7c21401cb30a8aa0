"""What the next server would find in the ledger, when a request follows a reply at once.

A client can have a whole reply, such as a 204's head, before the app has ended that reply.
"""

import asyncio
import os
import socket
from functools import partial
from types import SimpleNamespace

import pytest

from aenv_core.host.tasks import poll_until
from aenv_core.restarts.calls import current_call
from aenv_core.restarts.handover import Handover, Interruption
from aenv_core.restarts.keeper import KeptSockets
from aenv_core.server.http import HttpServer
from aenv_core.server.kept_connections import KeptProtocol

SANDBOX = "a" * 20
PID, POSITION = 7, 5


def request(path, length=0):
    return (
        f"POST {path} HTTP/1.1\r\nsandbox: {SANDBOX}\r\ncontent-length: {length}\r\n\r\n".encode()
    )


class Rig:
    """A server and one client. The reply to `/late` ends only once the next request has come."""

    def __init__(self):
        self.held = {}
        self.keeper = SimpleNamespace(hold=self.held.__setitem__, release=self.held.pop)
        self.handover = Handover(self.keeper, KeptSockets())
        self.server = HttpServer(self.app, "none", grace_seconds=0)
        self.server.config.http_protocol_class = partial(KeptProtocol, self.handover, print)
        self.may_end = asyncio.Event()

    async def app(self, scope, receive, send):
        call, path = current_call.get(), scope["path"]
        call.note_sandbox(SANDBOX)
        status = 204 if path in ("/late", "/quick") else 200
        if path == "/command":
            call.follow_command(PID)
            call.expect_piece(POSITION)
        await send({"type": "http.response.start", "status": status})
        if status == 200:
            await send({"type": "http.response.body", "body": b"piece", "more_body": True})
            await asyncio.Event().wait()
        if path == "/late":
            await self.may_end.wait()
        await send({"type": "http.response.body"})

    async def send(self, data):
        """Returns once the server has read it."""
        (entry,) = self.handover.ledger.entries()
        expected = entry.read + len(data)
        self.writer.write(data)
        await poll_until(lambda: entry.read >= expected)

    async def expect(self, ending):
        await asyncio.wait_for(self.reader.readuntil(ending), 30)

    async def send_behind(self, first, *pieces):
        """Sends the pieces once the client has the reply to `first`, and then lets that end."""
        await self.send(first)
        await self.expect(b"\r\n\r\n")
        for piece in pieces:
            await self.send(piece)
        self.may_end.set()

    def interruptions(self):
        connections = [socket.socket(fileno=os.dup(each)) for each in self.held.values()]
        kept = KeptSockets(self.handover.ledger.descriptor, None, connections)
        try:
            return Handover(self.keeper, kept).restart.interruptions
        finally:
            kept.close_sockets()


@pytest.fixture
async def rig():
    rig, stop = Rig(), asyncio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(rig.server.serve_until(listener, stop))
        rig.reader, rig.writer = await asyncio.open_connection(*listener.getsockname())
        await poll_until(lambda: bool(rig.held))
        yield rig
        rig.writer.close()
        stop.set()
        await serving
    os.close(rig.handover.ledger.descriptor)


async def test_a_command_that_follows_an_unended_reply_has_its_position(rig):
    await rig.send_behind(request("/late"), request("/command"))
    await rig.expect(b"piece")
    assert rig.interruptions() == {SANDBOX: Interruption(commands={PID: POSITION})}


async def test_a_finished_call_that_followed_an_unended_reply_is_not_cut(rig):
    await rig.send_behind(request("/late"), request("/quick"))
    await rig.expect(b"\r\n\r\n")
    assert rig.interruptions() == {}


@pytest.mark.parametrize("first", ["/late", "/quick"])
@pytest.mark.parametrize("pieces", [[b"x", request("/slow")], [b"x" + request("/slow")]], ids=len)
async def test_a_call_after_a_body_that_was_answered_early_is_cut(rig, first, pieces):
    await rig.send_behind(request(first, length=1), *pieces)
    await rig.expect(b"piece")
    assert rig.interruptions() == {SANDBOX: Interruption(lost_a_call=True)}


async def test_a_call_in_a_real_pipeline_is_cut(rig):
    await rig.send(request("/quick") + request("/slow"))
    await rig.expect(b"piece")
    assert rig.interruptions() == {SANDBOX: Interruption(lost_a_call=True)}
