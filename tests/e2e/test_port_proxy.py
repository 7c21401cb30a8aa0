"""HTTP, server-sent events and WebSockets, through the proxy to real sandboxes."""

import hashlib
import os
import re
import socket
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import ConnectionClosedError

from tests.support.client import WEB_PORT as PORT
from tests.support.client import route, start_web, websocket

MEGABYTE = 1 << 20
SILENCE_SECONDS = float(os.environ.get("WEBSOCKET_SILENCE_SECONDS", "65"))
NOTICE_SECONDS = 5
"""How soon a client must learn that its sandbox has ended."""

GREETING = b"\x81\x05hello"


@contextmanager
def bare_websocket(server, sandbox, early=b""):
    """A client that would answer no ping. Yields its socket, and a file that reads from it."""
    request = (
        f"GET /ws HTTP/1.1\r\nHost: {sandbox.get_host(PORT)}\r\nConnection: Upgrade\r\n"
        "Upgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection,
        connection.makefile("rb") as reader,
    ):
        connection.sendall(request.encode() + early)
        assert reader.readline().startswith(b"HTTP/1.1 101")
        while reader.readline().strip():
            pass
        assert reader.read(len(GREETING)) == GREETING
        yield connection, reader


def assert_echoes_8_mib(connection, reader):
    message = os.urandom(8 * MEGABYTE)
    size = len(message).to_bytes(8)
    connection.sendall(b"\x82\xff" + size + bytes(4) + message)
    # Anything that the proxy had sent of its own would come first.
    assert reader.read(10) == b"\x82\x7f" + size
    assert reader.read(len(message)) == message


def resident_megabytes(server):
    return (
        int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) >> 10
    )


@pytest.fixture
def web(server, sandbox):
    start_web(sandbox)
    with httpx.Client(base_url=server.url, headers=route(sandbox), timeout=30) as client:
        yield client


def test_routing_by_header(web):
    seen = web.get("/a%2Fb?q=1", headers={"Authorization": "Bearer mine"}).json()
    assert seen["path"] == "/a%2Fb?q=1"
    assert seen["headers"]["authorization"] == "Bearer mine"
    assert "e2b-sandbox-id" not in seen["headers"]


def test_routing_by_host_name_and_following_a_redirect(server, sandbox):
    start_web(sandbox)

    class WildcardDns(httpx.HTTPTransport):
        def handle_request(self, request):
            assert request.url.host.endswith(".localhost")
            url = request.url.copy_with(host="127.0.0.1")
            return super().handle_request(httpx.Request("GET", url, headers=request.headers))

    with httpx.Client(transport=WildcardDns(), follow_redirects=True) as client:
        seen = client.get(f"http://{sandbox.get_host(PORT)}/redirect").json()
    assert (seen["path"], seen["headers"]["host"]) == ("/landed", sandbox.get_host(PORT))


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_listener_on_loopback_is_reached(server, sandbox, address):
    start_web(sandbox, address)
    assert httpx.get(f"{server.url}/here", headers=route(sandbox)).json()["path"] == "/here"
    with websocket(server, sandbox) as client:
        client.send("ping")
        assert [client.recv(30), client.recv(30)] == ["hello", "ping"]


def test_a_closed_port_and_a_dead_sandbox_are_told_apart(server, sandbox):
    closed = httpx.get(server.url, headers=route(sandbox))
    sandbox.kill()
    dead = httpx.get(server.url, headers=route(sandbox))
    assert (closed.status_code, dead.status_code) == (502, 502)
    assert "port is not open" in closed.json()["message"]
    assert "was not found" in dead.json()["message"]


def test_each_event_arrives_before_the_next_is_sent(web):
    with web.stream("GET", "/events") as reply:
        events = filter(None, reply.iter_lines())
        for number in range(5):
            assert next(events) == f"data: {number}"
            web.get("/tick")


def test_large_bodies_pass_in_flat_memory(server, web):
    block, count = os.urandom(MEGABYTE), 256
    before = resident_megabytes(server)
    growth, digest = [], hashlib.sha256()

    def upload():
        for _ in range(count):
            growth.append(resident_megabytes(server) - before)
            digest.update(block)
            yield block

    reply = web.put("/", content=upload(), headers={"Content-Length": str(count * MEGABYTE)})
    assert reply.text == digest.hexdigest()
    received = 0
    with web.stream("GET", f"/zeros/{count}") as reply:
        for piece in reply.iter_bytes(MEGABYTE):
            growth.append(resident_megabytes(server) - before)
            received += len(piece)
    assert received == count * MEGABYTE
    assert max(growth) < 64


def test_a_kill_fails_a_stream(sandbox, web):
    with web.stream("GET", "/events", timeout=NOTICE_SECONDS) as reply:
        lines = reply.iter_lines()
        assert next(lines) == "data: 0"
        sandbox.kill()
        with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
            list(lines)


@pytest.mark.parametrize("farewell", ["with a FIN", "in silence"])
def test_a_kill_closes_a_websocket(server, sandbox, farewell):
    start_web(sandbox)
    with websocket(server, sandbox) as client:
        assert client.recv(30) == "hello"
        if farewell == "in silence":
            # SIOCSIFFLAGS takes the link down, after the command's own reply has left.
            down = "fcntl.ioctl(socket.socket(), 0x8914, b'eth0'.ljust(40, bytes(1)))"
            script = f"import fcntl, socket, time; time.sleep(0.5); {down}"
            sandbox.commands.run(f'python3 -c "{script}"', user="root", background=True)
            time.sleep(2)
        sandbox.kill()
        with pytest.raises(ConnectionClosedError):
            client.recv(NOTICE_SECONDS)


def test_frames_sent_with_the_handshake_are_not_lost(server, sandbox):
    start_web(sandbox)
    with bare_websocket(server, sandbox, early=b"\x81\x85" + bytes(4) + b"early") as (_, reader):
        assert reader.read(7) == b"\x81\x05early"


@pytest.mark.timeout(SILENCE_SECONDS + 900)
@pytest.mark.large
def test_a_silent_websocket_stays_open_also_under_load(server, sandbox):
    sandbox.set_timeout(int(SILENCE_SECONDS) + 300)
    start_web(sandbox)
    with bare_websocket(server, sandbox) as calm, bare_websocket(server, sandbox) as loaded:
        time.sleep(SILENCE_SECONDS)
        assert_echoes_8_mib(*calm)
        sandbox.commands.run("for _ in $(seq 16); do timeout 30 yes > /dev/null & done")
        time.sleep(10)
        assert_echoes_8_mib(*loaded)


def test_a_websocket_outlives_the_server(server):
    sandbox = Sandbox.create("base")
    start_web(sandbox)
    with websocket(server, sandbox) as client:
        server.kill()
        try:
            client.send("while it is away")
            assert [client.recv(30), client.recv(30)] == ["hello", "while it is away"]
        finally:
            server.start()
        client.send("once it is back")
        assert client.recv(30) == "once it is back"
        assert httpx.get(server.url, headers=route(sandbox)).status_code == 200
        Sandbox.kill(sandbox.sandbox_id)
        with pytest.raises(ConnectionClosedError):
            client.recv(NOTICE_SECONDS)


def test_a_sandbox_without_internet_is_still_reached(server):
    with Sandbox.create("base", allow_internet_access=False) as sandbox:
        start_web(sandbox)
        assert httpx.get(f"{server.url}/in", headers=route(sandbox)).json()["path"] == "/in"
