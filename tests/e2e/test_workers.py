"""A node of several workers acts as one, and the loss of a worker ends no sandbox."""

import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, Template
from websockets.exceptions import InvalidMessage
from websockets.sync.client import connect

from tests.support import leaks
from tests.support.client import NO_POOL, WEB_PORT, Client, output, route, start_web, succeeded
from tests.support.envd import wait_until
from tests.support.restarts import away, expect_every_byte, problems, restart
from tests.support.server import Server
from tests.support.workers import kill_worker, only, owner_of, supervisor_pid, through, worker_pids

NUMBERS = range(3)
LIMIT = 7
SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "container",
    "AENV_WORKERS": str(len(NUMBERS)),
    "AENV_SANDBOXES__MAX_COUNT": str(LIMIT),
    "AENV_SANDBOXES__QUEUE_SECONDS": "0",
}


@pytest.fixture(scope="module")
def own_server():
    with Server(SETTINGS) as server:
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture
def own(own_server):
    client = Client(own_server)
    yield client
    client.kill_all()
    client.expect_machines(0)


@pytest.fixture
def edges(own_server):
    with ExitStack() as stack:
        yield [stack.enter_context(through(own_server, number)) for number in NUMBERS]


def create(http, template="base"):
    return http.post("/sandboxes", json={"templateID": template, "timeout": 300, "secure": True})


def one_for_each(client):
    """A create stays with the worker that gets it."""
    sandboxes = []
    for number in NUMBERS:
        with through(client.server, number) as http:
            sandboxes.append(Sandbox.connect(succeeded(create(http))["sandboxID"], **client.sdk))
    assert [owner_of(client.server, each) for each in sandboxes] == list(NUMBERS)
    return sandboxes


def connected_to(server, number):
    with only(server, number):
        raw = socket.create_connection(("127.0.0.1", server.port))
        raw.sendall(b"HEAD /health HTTP/1.1\r\nhost: localhost\r\n\r\n")
        assert b" 200 " in raw.recv(1000)
    return raw


def for_envd(sandbox):
    return route(sandbox) | {
        "E2b-Sandbox-Port": "49983",
        "X-Access-Token": sandbox._envd_access_token,
    }


def test_every_worker_serves_every_sandbox(own, edges):
    content = os.urandom(5 << 20)
    for sandbox in one_for_each(own):
        start_web(sandbox)
        path, envd = f"/sandboxes/{sandbox.sandbox_id}", for_envd(sandbox)
        for number, http in enumerate(edges):
            file, sent = {"path": f"/tmp/{number}"}, {"content-type": "application/octet-stream"}
            succeeded(http.post("/files", params=file, content=content, headers=envd | sent))
            assert http.post(f"{path}/pause").status_code == 204
            assert succeeded(http.get(path))["state"] == "paused"
            succeeded(http.post(f"{path}/connect", json={"timeout": 300}))
            assert http.get("/files", params=file, headers=envd).content == content
            wrong = envd | {"X-Access-Token": "wrong"}
            assert http.get("/files", params=file, headers=wrong).status_code == 401
            signed = http.get(sandbox.download_url(file["path"], use_signature_expiration=60))
            assert signed.content == content
            assert len(succeeded(http.get("/v2/sandboxes"))) == len(NUMBERS)


def test_a_websocket_reaches_another_workers_sandbox_and_outlasts_both(own):
    sandbox = one_for_each(own)[1]
    start_web(sandbox)
    raw = connected_to(own.server, 2)
    with connect("ws://localhost/ws", sock=raw, additional_headers=route(sandbox)) as opened:
        for number in (None, 1, 2):
            if number:
                kill_worker(own.server, number)
            opened.send("hello")
            assert opened.recv(30) == "hello"


def test_a_handshake_whose_owner_is_lost_is_cut_and_not_refused(own):
    sandbox = one_for_each(own)[1]
    silent = f"""import socket, time
guest = socket.create_server(("", {WEB_PORT})); open("/tmp/listening", "w")
client = guest.accept()[0]; client.recv(1); open("/tmp/asked", "w"); time.sleep(300)"""
    sandbox.commands.run(f"python3 -c '{silent}' &> /dev/null &")
    wait_until(lambda: sandbox.files.exists("/tmp/listening"))
    with connected_to(own.server, 2) as raw, ThreadPoolExecutor(1) as threads:
        opening = threads.submit(
            connect,
            "ws://localhost/ws",
            sock=raw,
            additional_headers=route(sandbox),
            open_timeout=120,
        )
        wait_until(lambda: sandbox.files.exists("/tmp/asked"))
        kill_worker(own.server, 1)
        with pytest.raises(InvalidMessage):  # a 502 would blame the sandbox's port
            opening.result()
    assert problems(own, sandbox) == {"server_restarted"}


def test_the_loss_of_a_worker_ends_no_sandbox_and_marks_no_idle_one(own, edges):
    sandboxes = one_for_each(own)
    states = [own.hold_state(each) for each in sandboxes]
    own.pause(sandboxes[2], "frozen")
    for number in (1, 2, 1):
        kill_worker(own.server, number)
    for http in edges:  # their connections have passed to the replacements
        assert len(succeeded(http.get("/v2/sandboxes"))) == len(NUMBERS)
    assert [own.ask(each.connect()) for each in sandboxes] == states
    assert [problems(own, each) for each in sandboxes] == [set()] * len(NUMBERS)
    own.expect_machines(len(NUMBERS))


def test_every_byte_arrives_once_whoever_is_lost(own):
    sandbox, server = one_for_each(own)[1], own.server
    lose_owner = partial(kill_worker, server, 1)
    cuts = [lose_owner, partial(restart, server), lose_owner, partial(restart, server, "stop")]
    expect_every_byte(sandbox, [*cuts, lose_owner], batch=50)
    assert problems(own, sandbox) == set()


@pytest.mark.parametrize(("edge", "owner", "lost"), [(1, 0, 1), (0, 1, 1), (1, 2, 2), (1, 2, 1)])
def test_a_call_that_a_loss_cuts_marks_only_its_sandbox(own, edge, owner, lost):
    sandboxes = one_for_each(own)
    headers = "".join(f"{name}: {text}\r\n" for name, text in for_envd(sandboxes[owner]).items())
    with connected_to(own.server, edge) as upload:
        upload.sendall(
            f"POST /files?path=/tmp/upload HTTP/1.1\r\nhost: localhost\r\n{headers}"
            "content-length: 10\r\ncontent-type: application/octet-stream\r\n\r\nhalf".encode()
        )
        succeeded(own.http.get(f"/sandboxes/{sandboxes[owner].sandbox_id}"))
        kill_worker(own.server, lost)
        with pytest.raises(ConnectionResetError):  # a 503 would have the client repeat the call
            upload.recv(1000)
        wait_until(lambda: problems(own, sandboxes[owner]))
    marks = [{"server_restarted"} if number == owner else set() for number in NUMBERS]
    assert [problems(own, each) for each in sandboxes] == marks
    assert not sandboxes[owner].files.exists("/tmp/upload")


def test_the_nodes_limit_and_counts_cover_all_workers(own, edges):
    def started(http):
        counts = re.findall(
            r'^aenv_sandboxes\{state="running"\} (.*)', http.get("/metrics").text, re.M
        )
        return float(counts[0])

    statuses = [create(edges[at % len(edges)]).status_code for at in range(LIMIT + len(edges))]
    assert statuses == [201] * LIMIT + [429] * len(edges)
    assert [started(http) for http in edges] == [LIMIT] * len(edges)
    ours = leaks.loop_files(own.server.home)
    assert len(ours) == len(set(ours)), "two devices would cache a template twice"


def test_no_counter_falls_when_a_worker_is_lost(own, edges):
    def starts():
        page = edges[0].get("/metrics").text
        return sum(map(float, re.findall(r"^aenv_sandbox_start_seconds_count.* (.*)", page, re.M)))

    before = starts()
    one_for_each(own)
    for number in (1, 2, 1):
        assert starts() == before + len(NUMBERS)
        kill_worker(own.server, number)
        edges[number].get("/health").raise_for_status()


def test_a_read_goes_on_when_the_owner_is_lost(own, edges):
    sandbox = one_for_each(own)[1]
    succeeded(edges[0].get(f"/sandboxes/{sandbox.sandbox_id}"))  # leaves a line to the owner open
    os.kill(worker_pids(own.server)[1], signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        reading = threads.submit(edges[0].get, f"/sandboxes/{sandbox.sandbox_id}")
        assert not wait([reading], 0.3).done
        kill_worker(own.server, 1)
        assert succeeded(reading.result())["state"] == "running"
    assert problems(own, sandbox) == set()


def test_no_worker_answers_once_the_main_one_has_died(own):
    for _ in range(3):
        with away(own.server), pytest.raises(httpx.ReadTimeout):
            own.http.get("/health", timeout=0.1)


def test_every_worker_sees_a_change_of_template_at_once(own, edges):
    for word in ("first", "second"):
        own.build(Template().from_template("base").run_cmd(f"echo {word} > ~/word"), "worded")
        for http in edges:
            sandbox = Sandbox.connect(succeeded(create(http, "worded"))["sandboxID"], **own.sdk)
            assert output(sandbox, "cat ~/word") == word
            sandbox.kill()
    edges[1].delete("/templates/worded").raise_for_status()
    assert [create(http, "worded").status_code for http in edges] == [404] * len(edges)


def test_sandboxes_outlive_each_change_in_the_number_of_workers(own):
    sandboxes, server = one_for_each(own), own.server
    states = [own.hold_state(each) for each in sandboxes]
    for count in (1, 4, 2, len(NUMBERS)):
        own.pause(sandboxes[count % len(NUMBERS)], "local")
        server.settings["AENV_WORKERS"] = str(count)
        restart(server, "kill" if count % 2 else "stop")
        assert [own.ask(each.connect()) for each in sandboxes] == states
        assert len(list(server.home.glob("keeper*.socket"))) <= count
        own.expect_machines(len(NUMBERS))


def test_every_worker_saves_its_sandboxes_at_a_stop_that_asks_for_it(own):
    server = own.server
    server.settings["AENV_SANDBOXES__ON_STOP"] = "save"
    restart(server, "stop")
    del server.settings["AENV_SANDBOXES__ON_STOP"]
    sandboxes = one_for_each(own)
    states = [own.hold_state(each) for each in sandboxes]
    assert server.stop() == 0
    try:
        own.expect_machines(0)
    finally:
        server.start()
    assert [own.ask(each) for each in sandboxes] == states


def test_the_server_ends_with_its_supervisor_and_the_sandboxes_do_not(own):
    sandboxes, server = one_for_each(own), own.server
    os.kill(supervisor_pid(server), signal.SIGKILL)
    wait_until(lambda: ") Z " in Path(f"/proc/{server.pid}/stat").read_text())
    restart(server)
    assert "supervisor has been killed" in server.log()
    assert [output(each, "echo alive") for each in sandboxes] == ["alive"] * len(NUMBERS)


def test_all_workers_together_keep_no_more_spare_addresses_than_one(make_client):
    client = make_client({"AENV_WORKERS": "2"})
    for _ in range(80):
        succeeded(create(client.http))
    client.kill_all()
    client.expect_machines(0)
    wait_until(lambda: not leaks.holdings(client.server.home)["addresses"])
