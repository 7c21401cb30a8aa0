"""Calls between workers, with the called one played by a bare socket."""

import asyncio
import socket
from contextlib import aclosing

import pytest

from aenv_core.model.worker import Worker
from aenv_core.peers.calls import Peers, socket_path
from aenv_core.peers.lines import WorkerLostError


async def test_only_the_loss_of_a_worker_that_will_be_replaced_is_an_error(tmp_path_factory):
    worker, loop = Worker(1, 3, tmp_path_factory.mktemp("w")), asyncio.get_running_loop()

    async def call_that_loses(number):
        with socket.create_server(socket_path(worker, number), family=socket.AF_UNIX) as listener:
            listener.setblocking(False)
            call = asyncio.create_task(peers.call(number, "anything"))
            with (await loop.sock_accept(listener))[0] as line:
                line.send(await loop.sock_recv(line, 1))
                assert await loop.sock_recv(line, 1000)
        return call

    async with aclosing(Peers(worker)) as peers:
        to_main = await call_that_loses(0)
        with pytest.raises(WorkerLostError):
            await (await call_that_loses(2))
        assert not to_main.done()  # this worker is about to die too, and must tell no client
        to_main.cancel()
