"""The proxy in the real HTTP server, byte by byte. The test plays both client and sandbox."""

import asyncio
import json
import socket
from contextlib import ExitStack, suppress

import pytest
from starlette.responses import JSONResponse

from aenv_core.interfaces.frontend import PortTarget
from aenv_core.model.errors import PortClosedError, SandboxNotFoundError
from aenv_core.server.http import HttpServer
from aenv_core.server.proxy.port_proxy import PortProxy

pytestmark = pytest.mark.timeout(60)

GET = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"
UPGRADE = b"GET /ws HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


class Peer:
    def __init__(self, reader, writer):
        self.reader, self.writer, self.send = reader, writer, writer.write

    async def head(self) -> list[str]:
        return (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")

    async def expect(self, data: bytes) -> None:
        assert await self.reader.readexactly(len(data)) == data

    async def refusal(self) -> str:
        status, *fields = await self.head()
        assert status.startswith("HTTP/1.1 502")
        length = int(dict(field.split(": ") for field in fields)["content-length"])
        return json.loads(await self.reader.readexactly(length))

    async def send_until_blocked(self) -> int:
        for megabytes in range(256):
            self.send(bytes(1 << 20))
            try:
                await asyncio.wait_for(self.writer.drain(), 1)
            except TimeoutError:
                return megabytes
        return 256


def _abort(transport):
    # Python 3.11 fails on a transport that finished closing as its last write went out.
    with suppress(AttributeError):
        transport.abort()


class Rig:
    """Stands in for the platform and its one sandbox."""

    def __init__(self, cleanup):
        self.cleanup = cleanup
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.dialled = asyncio.Queue()
        self.watchers = set()
        self.listening = True
        self.ending = None
        self.save_watchers = set()

    async def enter(self, sandbox_id):
        return self

    async def dial(self, port):
        if not self.listening:
            raise PortClosedError("nothing listens")
        ours, theirs = socket.socketpair()
        self.dialled.put_nowait(await self._peer(sock=ours))
        return theirs

    def on_end(self, callback):
        self.watchers.add(callback)
        return lambda: self.watchers.discard(callback)

    def on_save(self, callback):
        self.save_watchers.add(callback)
        return lambda: self.save_watchers.discard(callback)

    def end(self):
        self.ending = SandboxNotFoundError("box", "it was killed")
        for callback in list(self.watchers):
            callback()

    async def client(self, request):
        client = await self._peer(*self.listener.getsockname())
        client.send(request)
        return client

    async def connect(self, request):
        client = await self.client(request)
        upstream = await self.dialled.get()
        upstream.request = await upstream.head()
        return client, upstream

    async def _peer(self, *address, **options):
        peer = Peer(*await asyncio.open_connection(*address, **options))
        self.cleanup.callback(_abort, peer.writer.transport)
        return peer


@pytest.fixture
async def rig(caplog):
    def refuse(error):
        return JSONResponse(f"{type(error).__name__}: {error}", 502)

    target = PortTarget("box", 80, refuse, drop_headers=[b"x-route"])
    stop = asyncio.Event()
    with ExitStack() as cleanup:
        rig = Rig(cleanup)
        proxy = PortProxy(rig.enter, relay=None)
        ws = proxy.websocket_protocol(lambda scope: target if scope["path"] == "/ws" else None)
        server = HttpServer(lambda *request: proxy.http(target, *request), ws)
        serving = asyncio.create_task(server.serve_until(rig.listener, stop))
        yield rig
    stop.set()
    await serving
    for close_idle in list(rig.save_watchers):
        close_idle()
    assert not rig.watchers
    assert not [record for record in caplog.get_records("call") if record.exc_info]


async def test_only_end_to_end_headers_cross(rig):
    client, upstream = await rig.connect(
        b"GET /a%2Fb?q=%20 HTTP/1.1\r\nHost: 80-box.test\r\nX-Route: box\r\nCookie: a\r\n"
        b"Connection: keep-alive, X-Hop, Host\r\nX-Hop: 1\r\nProxy-Authorization: s\r\n\r\n"
    )
    assert upstream.request == [
        "GET /a%2Fb?q=%20 HTTP/1.1",
        "host: 80-box.test",
        "cookie: a",
    ]
    upstream.send(
        b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nSet-Cookie: a\r\nSet-Cookie: b\r\n"
        b"Connection: close, X-Hop\r\nX-Hop: 1\r\nContent-Length: 2\r\n\r\nok and more"
    )
    assert (await client.head())[1:] == ["set-cookie: a", "set-cookie: b", "content-length: 2"]
    await client.expect(b"ok")

    client.send(GET)
    (await rig.dialled.get()).send(b"HTTP/1.0 201 Created\r\n\r\n")
    assert (await client.head())[0] == "HTTP/1.1 201 Created"


async def test_both_directions_stream_at_once(rig):
    client, upstream = await rig.connect(
        b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    )
    upstream.send(CHUNKED)
    await client.head()
    for chunk in (b"1\r\na\r\n", b"2\r\nbc\r\n", b"0\r\n\r\n"):
        client.send(chunk)
        await upstream.expect(chunk)
        upstream.send(chunk)
        await client.expect(chunk)


async def test_a_side_that_does_not_read_holds_the_other_back(rig):
    length = b"Content-Length: 9999999999\r\n\r\n"
    client, upstream = await rig.connect(b"PUT / HTTP/1.1\r\nHost: x\r\n" + length)
    upstream.send(b"HTTP/1.1 200 OK\r\n" + length)
    # What the kernel's buffers hold, and little more.
    assert await client.send_until_blocked() < 100
    assert await upstream.send_until_blocked() < 100


async def test_an_early_reply_to_an_upload_arrives(rig):
    client, upstream = await rig.connect(
        b"PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999\r\n\r\n"
    )
    upstream.send(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
    upstream.writer.close()
    client.send(bytes(1 << 20))
    assert (await client.head())[0].startswith("HTTP/1.1 413")


@pytest.mark.parametrize(
    ("method", "status"), [(b"HEAD", b"200"), (b"GET", b"204"), (b"GET", b"304")]
)
async def test_a_reply_without_a_body_may_name_a_length(rig, method, status):
    request = method + b" / HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"
    client, upstream = await rig.connect(request)
    upstream.send(b"HTTP/1.1 %s X\r\nContent-Length: 5\r\n\r\n" % status)
    assert status.decode() in (await client.head())[0]
    assert await client.reader.read() == b""


@pytest.mark.parametrize("request_head", [GET, UPGRADE], ids=["http", "websocket"])
class TestBeforeTheReply:
    async def test_a_client_that_leaves_closes_the_upstream(self, rig, request_head):
        client, upstream = await rig.connect(request_head)
        client.writer.close()
        assert await upstream.reader.read() == b""

    async def test_the_sandboxs_end_is_reported(self, rig, request_head):
        client, upstream = await rig.connect(request_head)
        rig.end()
        assert "SandboxNotFoundError" in await client.refusal()
        assert await upstream.reader.read() == b""

    async def test_a_closed_port_is_reported(self, rig, request_head):
        rig.listening = False
        assert "nothing listens" in await (await rig.client(request_head)).refusal()

    async def test_a_request_that_cannot_be_passed_on_is_refused(self, rig, request_head):
        client = await rig.client(request_head.replace(b"Host: x", b"Host: x\r\nHost: y"))
        assert (await client.head())[0].split()[1] in ("400", "502")
        assert rig.dialled.empty()

    @pytest.mark.parametrize(
        "reply",
        [
            pytest.param(b"SSH-2.0-OpenSSH\r\n\r\n", id="not-http"),
            pytest.param(b"HTTP/1.1 200 OK\r\nX: " + b"a" * 500_000, id="endless-header"),
            pytest.param(
                b"HTTP/1.1 200 OK\r\n" + b"X: y\r\n" * 20_000 + b"\r\n", id="many-headers"
            ),
            pytest.param(b"HTTP/1.1 100 Continue\r\n\r\n" * 100, id="endless-interim"),
            pytest.param(b"HTTP/1.1 999 Odd\r\n\r\n", id="status"),
            pytest.param(b"HTTP/1.1 200 OK\r\nX: a\x01b\r\n\r\n", id="control-character"),
            pytest.param(b"HTTP/1.1 200 OK\r\nContent-Length: 1, 2\r\n\r\n", id="two-lengths"),
        ],
    )
    async def test_a_malformed_reply_is_refused(self, rig, request_head, reply):
        client, upstream = await rig.connect(request_head)
        upstream.send(reply)
        assert "no valid HTTP reply" in await client.refusal()


@pytest.mark.parametrize("ending", ["sandbox ends", "upstream closes", "garbage"])
async def test_a_stream_that_is_cut_never_looks_complete(rig, ending):
    client, upstream = await rig.connect(GET)
    upstream.send(CHUNKED + b"1\r\na\r\n")
    await client.head()
    await client.expect(b"1\r\na\r\n")
    if ending == "sandbox ends":
        rig.end()
    elif ending == "upstream closes":
        upstream.writer.close()
    else:
        upstream.send(b"no chunk\r\n")
    assert await client.reader.read() == b""


async def test_a_client_that_leaves_a_stream_closes_the_upstream(rig):
    client, upstream = await rig.connect(GET)
    upstream.send(CHUNKED)
    await client.head()
    client.writer.close()
    assert await upstream.reader.read() == b""


async def test_a_declined_upgrade_is_passed_on_and_ends_the_connection(rig):
    client, upstream = await rig.connect(UPGRADE)
    assert upstream.request[-2:] == ["connection: Upgrade", "upgrade: websocket"]
    client.send(b"GET /next HTTP/1.1\r\nHost: x\r\nX-API-Key: secret\r\n\r\n")
    upstream.send(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 2\r\n\r\nno")
    assert (await client.head())[0].startswith("HTTP/1.1 403")
    assert await client.reader.read() == b"no"
    assert await upstream.reader.read() == b""


async def test_an_upgrade_for_no_sandbox_gets_a_json_404(rig):
    client = await rig.client(UPGRADE.replace(b"/ws", b"/other"))
    assert (await client.head())[0].startswith("HTTP/1.1 404")
    assert json.loads(await client.reader.read())["code"] == 404


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(
    ("framing", "body"),
    [(b"Content-Length: 3", b"new"), (b"Transfer-Encoding: chunked", b"3\r\nnew\r\n0\r\n\r\n")],
)
async def test_another_upgrade_is_served_as_plain_http(rig, framing, body, together):
    head = (
        b"PUT /f?a HTTP/1.1\r\nHost: x\r\nConnection: Upgrade, HTTP2-Settings\r\n"
        b"Upgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n%s\r\n\r\n" % framing
    )
    client = await rig.client(b"")
    for _ in range(2):
        client.send(head + body if together else head)
        upstream = await rig.dialled.get()
        assert await upstream.head() == [
            "PUT /f?a HTTP/1.1",
            "host: x",
            framing.decode().lower(),
            "connection: close",
        ]
        if not together:
            client.send(body)
        await upstream.expect(body)
        upstream.send(b"HTTP/1.1 204 No Content\r\n\r\n")
        assert (await client.head())[0].startswith("HTTP/1.1 204")


@pytest.mark.parametrize("client_leaves", [True, False])
async def test_an_upload_that_is_never_read_is_given_up(rig, monkeypatch, client_leaves):
    monkeypatch.setattr("aenv_core.server.proxy.upstream._STALL_SECONDS", 0.2)
    client, upstream = await rig.connect(
        b"PUT / HTTP/1.1\r\nHost: x\r\nContent-Length: 9999999999\r\n\r\n"
    )
    client.send(bytes(16 << 20))
    if client_leaves:
        client.writer.close()
    else:
        assert "stopped reading" in await client.refusal()
    while rig.watchers:
        await asyncio.sleep(0.02)
    assert len(await upstream.reader.read()) < 16 << 20
