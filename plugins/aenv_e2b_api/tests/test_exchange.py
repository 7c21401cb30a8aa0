import asyncio

import pytest

from aenv_e2b_api.exchange import ClientGoneError, Exchange, StatusError


class Client:
    def __init__(self):
        self.says, self.hears = asyncio.Queue(), asyncio.Queue()
        scope = {"method": "POST", "path": "/", "headers": []}
        self.exchange = Exchange(scope, self.says.get, self.hears.put)

    def send(self, data):
        self.says.put_nowait({"type": "http.request", "body": data, "more_body": True})

    def leave(self):
        self.says.put_nowait({"type": "http.disconnect"})


async def test_a_body_is_refused_as_soon_as_it_is_too_large():
    client = Client()
    client.send(b"x" * 6)
    client.send(b"x" * 6)
    with pytest.raises(StatusError) as caught:
        await client.exchange.body(10)
    assert caught.value.status == 413


async def test_half_a_body_is_not_taken_for_the_whole():
    client = Client()
    client.send(b"half")
    client.leave()
    with pytest.raises(ClientGoneError):
        await client.exchange.body(10)


async def test_a_silent_stream_pings_until_its_client_leaves():
    client = Client()

    async def stream():
        async with client.exchange.while_connected((0.01, b"ping")):
            await asyncio.Event().wait()

    task = asyncio.create_task(stream())
    assert [(await client.hears.get())["body"] for _ in range(2)] == [b"ping", b"ping"]
    client.leave()
    with pytest.raises(ClientGoneError):
        await task


async def test_a_finished_block_leaves_no_task_and_keeps_its_own_error():
    before = asyncio.all_tasks()
    with pytest.raises(TimeoutError):
        async with Client().exchange.while_connected():
            raise TimeoutError
    await asyncio.sleep(0)
    assert asyncio.all_tasks() == before
