"""What a sandbox can do to another, and to the host. The server's world has no route out."""

import json
import socket
import time
from contextlib import ExitStack

import pytest
from e2b import Template

from aenv_core.host.namespaces import entered_network
from tests.support.client import NO_POOL, WEB_PORT, Client, output, start_web, succeeded, websocket
from tests.support.network import HOST, PUBLIC, World
from tests.support.server import Server
from tests.support.sites import forwarded

SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "container",
    "AENV_NETWORK__DETECT": "false",
    "AENV_NETWORK__DNS_SERVERS": PUBLIC,
    "AENV_SANDBOXES__MAX_PROCESSES": "48",
    "AENV_SANDBOXES__DISK_MB": "64",
}
# Each says when it has met its limit, and presses on. It stops by itself if the test does not.
PRELUDE = "import os, time\nend = time.monotonic() + 30\nwhile time.monotonic() < end:"
HOGS = {
    "fork bomb": """
    try:
        os.fork()
    except BlockingIOError:
        if "told" not in dir():
            told = os.write(1, b"at its limit")
""",
    "memory hog": """
    if not os.fork():
        held = [b"x" * (8 << 20) for _ in range(64)]
        os._exit(0)
    if os.wait()[1] == 9:
        os.write(1, b"at its limit")
""",
    "disk filler": """
    try:
        with open("/filler", "ab", buffering=0) as file:
            if file.tell() < 256 << 20:
                file.write(bytes(1 << 20))
    except OSError as error:
        if error.errno == 28 and "told" not in dir():
            told = os.write(1, b"at its limit")
""",
}
PROBLEMS = {"fork bomb": [], "memory hog": ["out_of_memory"], "disk filler": ["disk_full"]}
NEEDS_ALL_THREE = """
for n in $(seq 20); do sleep 600 & done; kill $(jobs -p)
head -c 32M /dev/zero > /dev/shm/memory && cp /dev/shm/memory /tmp/disk && wc -c < /tmp/disk
rm /dev/shm/memory /tmp/disk
"""


@pytest.fixture(scope="module")
def client(server):
    """The shared server has made the base image, which this one could not download."""
    with ExitStack() as stack:
        world = World(stack)
        with entered_network(world.host.fd):
            isolated = Server(SETTINGS).__enter__()

        @stack.callback
        def close():
            with entered_network(world.host.fd):
                isolated.close()

        # The SDK's threads stay in the real network.
        door = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        stack.enter_context(forwarded(door, world.host, isolated.port))
        isolated.url = f"http://127.0.0.1:{door.getsockname()[1]}"
        client = Client(isolated)
        client.world = world
        client.build(Template().from_template("base"), "small", cpu_count=1, memory_mb=128)
        yield client
        assert "Traceback" not in isolated.log()


@pytest.fixture(scope="module")
def neighbour(client):
    """A sandbox, and a WebSocket to it that must last through all the tests."""
    with client.create("small") as sandbox, ExitStack() as stack:
        start_web(sandbox)
        with entered_network(client.world.host.fd):
            connection = stack.enter_context(websocket(client.server, sandbox))
        assert connection.recv(60) == "hello"
        yield sandbox, connection


def record_of(client, sandbox):
    return succeeded(client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}"))


@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_leaves_its_neighbour_working(client, neighbour, hog):
    sandbox, connection = neighbour
    with client.create("small") as greedy:
        greedy.files.write("/hog.py", PRELUDE + HOGS[hog], user="root")
        running = greedy.commands.run("exec python3 /hog.py", user="root", background=True)
        assert next(iter(running))[0].startswith("at its limit")
        for number in range(3):
            assert output(sandbox, NEEDS_ALL_THREE) == str(32 << 20)
            connection.send(f"ping {number}")
            assert connection.recv(60) == f"ping {number}"
        with client.create("small") as newcomer:
            assert output(newcomer, "echo started") == "started"
    record = record_of(client, greedy)
    assert (record["ending"], [each["kind"] for each in record["problems"]]) == (
        "killed",
        PROBLEMS[hog],
    )
    assert record_of(client, sandbox)["problems"] == []


def test_a_sandbox_reaches_no_port_of_another_or_of_the_host(client, neighbour):
    world = client.world
    world.outside.listen(WEB_PORT)
    world.host.listen(WEB_PORT)
    # The WebSocket's last leg shows the host's inner address, and the neighbour's.
    ends = world.host.run(f"ss -Htn state established dport = :{WEB_PORT}").split()[2:4]
    inner, other = (end.rpartition(":")[0] for end in ends)
    closed = [(address, WEB_PORT) for address in (other, inner, HOST, "127.0.0.1")]
    closed.append(("127.0.0.1", client.server.port))
    assert all(world.host.reaches(*place) for place in closed)
    places = json.dumps([*closed, (PUBLIC, WEB_PORT)])
    program = f"""
import socket
for address, port in {places}:
    if not socket.socket().connect_ex((address, port)):
        print(address)
"""
    with client.create("small") as sandbox:
        sandbox.files.write("/try.py", program, user="root")
        assert output(sandbox, "python3 /try.py", user="root") == PUBLIC


def test_a_connection_to_the_outside_outlasts_a_pause_of_some_seconds(client):
    listener = client.world.outside.listen(WEB_PORT + 1)
    with listener, client.create("small") as sandbox:
        echo = f"exec 3<> /dev/tcp/{PUBLIC}/{WEB_PORT + 1}; cat <&3 >&3"
        sandbox.commands.run(echo, background=True, timeout=0)
        with listener.accept()[0] as peer:
            sandbox.pause()
            time.sleep(2)
            sandbox.connect()
            peer.sendall(b"x")
            assert peer.recv(1) == b"x"
        log = [entry["message"] for entry in record_of(client, sandbox)["log"]]
        assert any("counted a pause" in line and "connections" in line for line in log)
