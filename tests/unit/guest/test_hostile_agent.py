"""An agent that breaks the protocol ends its own session, with the fault named."""

import asyncio
import socket

import pytest

from aenv_core.guest.client import Guest
from aenv_core.guest.wire import HEADER, HELLO, MAGIC, MAX_CHUNK, PAIR, Frame, ProtocolError, blob
from aenv_core.model.guest import Command
from aenv_core.model.snapshot import StartSettings

GREETING = HELLO.pack(MAGIC, 1, 0, 0, 0)


def frame(kind, payload=b""):
    return HEADER.pack(len(payload), 1, 0, kind) + payload


async def against(reply, call):
    """The error that the session or the call ends with."""
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)

    async def connect():
        return ours

    guest = Guest(connect, StartSettings())
    tasks = [
        asyncio.create_task(work)
        for work in (call(guest), guest.channel.session.run(), _answer(theirs, reply))
    ]
    with theirs:
        done, pending = await asyncio.wait(tasks, timeout=20, return_when=asyncio.FIRST_EXCEPTION)
        for task in pending:
            task.cancel()
        await asyncio.wait(tasks)
    return next(task.exception() for task in done if isinstance(task.exception(), ProtocolError))


async def _answer(connection, reply):
    try:
        await asyncio.get_running_loop().sock_sendall(connection, reply)
    except OSError:  # the host has hung up
        return


@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (HELLO.pack(MAGIC, 99, 0, 0, 0), "unknown version 99"),
        (GREETING + HEADER.pack(1 << 31, 1, 0, Frame.STDOUT), "a frame of 2147483648 bytes"),
        (GREETING + frame(Frame.EXIT, b"x"), "malformed"),
        (GREETING + frame(99, PAIR.pack(0, 0)), "unexpected"),
        (GREETING + frame(Frame.STDOUT, bytes(MAX_CHUNK)) * 9, "beyond its window"),
        (GREETING + frame(Frame.STDOUT), "beyond its window"),
    ],
    ids=["version", "huge frame", "short field", "unknown type", "flood", "empty output"],
)
async def test_bad_frames(reply, fault):
    error = await against(reply, lambda guest: guest.processes.start(Command(["true"])))
    assert fault in str(error)


@pytest.mark.parametrize(
    ("output", "fault"),
    [
        (b"\xff\xff\xff\xff", "oversized"),
        (blob(b"\xff\xff\xff\x7f"), "cut short"),
        (b"\1", "too few"),
    ],
)
async def test_bad_records(output, fault):
    reply = GREETING + frame(Frame.STDOUT, output) + frame(Frame.EXIT, PAIR.pack(0, 0))
    assert fault in str(await against(reply, lambda guest: guest.files.stat("/")))
