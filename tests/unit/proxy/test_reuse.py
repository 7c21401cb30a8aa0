"""When the proxy uses a connection to a sandbox again. No timer fires unless a test shortens it."""

import asyncio
import socket
from contextlib import ExitStack

import h11
import pytest

from aenv_core.server.proxy import reuse
from aenv_core.server.proxy.upstream import Upstream
from tests.unit.proxy.test_proxy import GET, Rig, rig  # noqa: F401

# ruff: noqa: F811

pytestmark = pytest.mark.timeout(60)

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@pytest.fixture(autouse=True)
def _no_timers(monkeypatch):
    for name in ("_IDLE_SECONDS", "_TRIAL_SECONDS", "_SECONDS_BETWEEN_TRIALS"):
        monkeypatch.setattr(reuse, name, 3600)


async def answer(rig, client, upstream, kept):
    """Returns once the proxy holds `kept` connections, and serves no request."""
    upstream.send(OK)
    assert (await client.head())[0] == "HTTP/1.1 200 OK"
    await client.expect(b"ok")
    while not len(rig.watchers) == len(rig.save_watchers) == kept:
        await asyncio.sleep(0.001)


async def idle_and_on_trial(rig):
    for kept in (1, 2):
        client, upstream = await rig.connect(GET)
        await answer(rig, client, upstream, kept)
        yield upstream


@pytest.fixture
async def kept(rig):
    return [each async for each in idle_and_on_trial(rig)]


async def test_a_server_that_serves_two_at_once_gets_later_requests_on_the_first(rig, kept):
    for _ in range(3):
        client = await rig.client(GET)
        assert await kept[0].head() == ["GET / HTTP/1.1", "host: x"]
        await answer(rig, client, kept[0], 2)
    assert rig.dialled.empty()


async def test_a_server_with_one_thread_is_left_free(rig, monkeypatch):
    monkeypatch.setattr(reuse, "_TRIAL_SECONDS", 0.001)
    client, first = await rig.connect(GET)
    first.send(OK)
    assert await first.reader.read() == b""
    for _ in range(2):
        client, later = await rig.connect(GET)
        assert later.request[-1] == "connection: close"
        await answer(rig, client, later, 0)


async def test_a_server_with_threads_is_tried_again_as_soon_as_it_has_been_idle(rig, monkeypatch):
    await answer(rig, *await rig.connect(GET), 1)
    for name in ("_IDLE_SECONDS", "_TRIAL_SECONDS"):
        monkeypatch.setattr(reuse, name, 0.001)
    await answer(rig, *await rig.connect(GET), 0)
    assert "connection: close" not in (await rig.connect(GET))[1].request


async def test_a_server_that_drops_one_connection_for_the_next_proves_nothing(rig):
    for _ in range(3):
        client, upstream = await rig.connect(GET)
        await answer(rig, client, upstream, 1)
        upstream.writer.close()
        await upstream.writer.wait_closed()


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"POST / HTTP/1.1\r\nHost: x\r\n\r\n",
        b"DELETE / HTTP/1.1\r\nHost: x\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\na",
        b"GET / HTTP/1.1\r\nHost: x\r\nAuthorization: NTLM abc\r\n\r\n",
    ],
)
async def test_what_cannot_be_repeated_gets_its_own_connection_once(rig, kept, request_bytes):
    client, upstream = await rig.connect(request_bytes)
    assert upstream.request[-1] == "connection: close"
    upstream.writer.close()
    assert "no valid HTTP reply" in await client.refusal()
    assert rig.dialled.empty()


@pytest.mark.parametrize("is_racing", [False, True], ids=["before", "as the request goes out"])
@pytest.mark.parametrize("last_words", [b"", b"HTTP/1.1 408 Timeout\r\nContent-Length: 0\r\n\r\n"])
async def test_a_closed_idle_connection_fails_no_request(rig, kept, is_racing, last_words):
    client = await rig.client(GET if is_racing else b"")
    if is_racing:
        await kept[0].head()
    kept[0].send(last_words)
    kept[0].writer.close()
    await kept[0].writer.wait_closed()
    client.send(b"" if is_racing else GET)
    fresh = await rig.dialled.get()
    assert (await fresh.head())[0] == "GET / HTTP/1.1"
    await answer(rig, client, fresh, 2)


async def test_a_request_whose_reply_has_begun_is_not_repeated(rig, kept):
    client = await rig.client(GET)
    await kept[0].head()
    kept[0].send(OK[:-1])
    kept[0].writer.close()
    await client.head()
    assert await client.reader.read() == b"o"
    assert rig.dialled.empty()


@pytest.mark.parametrize("reply", [OK + OK, OK[:-1]], ids=["too much", "client leaves"])
async def test_a_connection_with_leftovers_is_closed(rig, kept, reply):
    client = await rig.client(GET)
    await kept[0].head()
    kept[0].send(reply)
    await client.head()
    client.writer.close()
    assert await kept[0].reader.read() == b""


@pytest.mark.parametrize("event", ["end", "save", "time"])
async def test_idle_connections_are_closed(rig, monkeypatch, event):
    if event == "time":
        monkeypatch.setattr(reuse, "_IDLE_SECONDS", 0.001)
        await answer(rig, *(first := await rig.connect(GET)), 1)
        (await rig.connect(GET))[1].send(OK)
        closing = [first[1]]
    else:
        closing = [each async for each in idle_and_on_trial(rig)]
        for callback in list(rig.watchers if event == "end" else rig.save_watchers):
            callback()
    assert [await each.reader.read() for each in closing] == [b""] * len(closing)


async def test_a_reply_without_a_length_is_not_left_open(rig):
    client, upstream = await rig.connect(GET)
    upstream.send(b"HTTP/1.1 200 OK\r\n\r\nok")
    assert await upstream.reader.read() == b""  # a server now sees that no request will follow
    upstream.writer.close()
    await client.head()
    await client.expect(b"2\r\nok\r\n0\r\n\r\n")


async def served(cleanup):
    ours, theirs = map(cleanup.enter_context, socket.socketpair())
    upstream = Upstream(ours, 80)
    await upstream.write(h11.Request(method="GET", target="/", headers=[("host", "x")]))
    await upstream.write(h11.EndOfMessage())
    theirs.send(OK)
    await upstream.read_head()
    while await upstream.read_body():
        pass
    return upstream


async def test_connections_are_bounded_and_stay_with_their_sandbox_and_port(monkeypatch):
    monkeypatch.setattr(reuse, "_MAX_FOR_A_PORT", 3)
    monkeypatch.setattr(reuse, "_MAX_IDLE", 5)
    reused = reuse.ReusedConnections()
    with ExitStack() as cleanup:
        one, other = Rig(cleanup), Rig(cleanup)
        for sandbox in (one, other):
            cleanup.enter_context(sandbox.listener)
            for _ in range(6):
                reused.release((sandbox, 80), await served(cleanup))
            assert not reused.wants_another((sandbox, 80))
            assert not reused.take((one, 81))
        assert (len(one.watchers), len(other.watchers)) == (3, 2)
        one.end()
        assert not reused.take((one, 80))
        assert reused.take((other, 80))
