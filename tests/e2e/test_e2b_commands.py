"""Commands and terminals."""

import base64
import contextlib
import hashlib
import http.client
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxNotRunningException,
    TimeoutException,
)

from tests.support.envd import STREAM, envd_client, frame, status_kb, stream, unframe, wait_until

START = "/process.Process/Start"
CONNECT = "/process.Process/Connect"


@pytest.fixture
def envd(sandbox):
    with envd_client(sandbox) as client:
        yield client


def shell(script, **more):
    return {"process": {"cmd": "/bin/sh", "args": ["-c", script]}, **more}


def is_alive(sandbox, pid):
    return sandbox.files.exists(f"/proc/{int(pid)}/cwd/.")


def type_and_wait(sandbox, terminal, line):
    sandbox.pty.send_stdin(terminal.pid, line.encode() + b"; exit\n")
    output = []
    terminal.wait(on_pty=output.append)
    return b"".join(output).decode()


def test_output_and_exit_code(sandbox):
    with pytest.raises(CommandExitException) as caught:
        sandbox.commands.run("echo 'öut 😀'; echo err >&2; exit 3")
    result = caught.value
    assert (result.stdout, result.stderr, result.exit_code) == ("öut 😀\n", "err\n", 3)


def test_user_and_working_directory(sandbox):
    def where(**options):
        return sandbox.commands.run("echo $(id -un) $USER $HOME $PWD", **options).stdout.split()

    assert where() == ["user", "user", "/home/user", "/home/user"]
    assert where(user="root", cwd="/etc") == ["root", "root", "/root", "/etc"]
    assert sandbox.commands.run("echo $(id -u) $(id -g)", user="12:34", cwd="/").stdout == "12 34\n"
    with pytest.raises(InvalidArgumentException, match="/nowhere"):
        where(cwd="/nowhere")
    with pytest.raises(AuthenticationException, match="stranger"):
        where(user="stranger")


@pytest.mark.parametrize("user", ["user", "root"])
def test_commands_and_file_calls_agree_on_a_relative_path_in_base(sandbox, user):
    sandbox.files.write("written", user, user=user)
    sandbox.commands.run("mv written moved", user=user)
    assert sandbox.files.read("moved", user=user) == user


def test_e2b_variables_are_set_unless_the_caller_sets_them(server):
    with Sandbox.create(envs={"E2B_SANDBOX": "mine"}) as sandbox:
        result = sandbox.commands.run("echo $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID")
        assert result.stdout.split() == ["mine", sandbox.sandbox_id, sandbox.get_info().template_id]


def test_a_long_script_and_a_large_variable(sandbox):
    value = "é'\"$x\n" * 10_000
    script = "#" * 100_000 + '\nprintf %s "$BIG"'
    assert sandbox.commands.run(script, envs={"BIG": value}).stdout == value


def test_a_backgrounded_child_neither_holds_the_command_nor_dies(sandbox):
    child = "until [ -e go ]; do sleep 0.05; done; seq 100000 && touch printed"
    assert sandbox.commands.run(f"({child}) & echo ok", timeout=20).stdout == "ok\n"
    sandbox.files.write("go", "")
    wait_until(lambda: sandbox.files.exists("printed"))


def test_a_missing_program_always_ends(sandbox):
    for _ in range(200):
        with pytest.raises(CommandExitException) as caught:
            sandbox.commands.run("no-such-cmd", timeout=20)
        assert caught.value.exit_code == 127
    with pytest.raises(InvalidArgumentException, match="no-such-shell"):
        sandbox.commands.run("true", shell=["no-such-shell", "-c"])


def test_stdin_is_closed_unless_asked_for(sandbox):
    assert sandbox.commands.run("cat", timeout=20).stdout == ""
    cat = sandbox.commands.run("cat", background=True, stdin=True)
    cat.send_stdin("one ")
    sandbox.commands.stream_input(cat.pid, ["two ", b"three"])
    cat.close_stdin()
    assert cat.wait().stdout == "one two three"
    closed = sandbox.commands.run("sleep 300", background=True)
    with pytest.raises(InvalidArgumentException):
        closed.send_stdin("lost")


def test_large_stdin_arrives_whole(sandbox):
    data = os.urandom(5 << 20)
    digest = sandbox.commands.run("sha256sum", background=True, stdin=True)
    digest.send_stdin(data)
    sandbox.commands.stream_input(digest.pid, [data, data])
    digest.close_stdin()
    assert digest.wait().stdout.split()[0] == hashlib.sha256(data * 3).hexdigest()


def test_list_and_kill(sandbox):
    sleeper = sandbox.commands.run("sleep 300", background=True, envs={"A": "1"}, cwd="/tmp")
    (info,) = sandbox.commands.list()
    assert (info.pid, info.cmd, info.args[-1]) == (sleeper.pid, "/bin/bash", "sleep 300")
    assert (info.envs, info.cwd) == ({"A": "1"}, "/tmp")
    assert sleeper.kill()
    with pytest.raises(CommandExitException) as caught:
        sleeper.wait()
    assert (caught.value.exit_code, caught.value.error) == (-1, "signal: killed")
    assert sandbox.commands.list() == []
    assert not sleeper.kill()
    assert not sandbox.commands.kill(1)


def test_list_and_connect_survive_a_restart(server, sandbox):
    sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "é"}).disconnect()
    (before,) = sandbox.commands.list()
    server.kill()
    server.start()
    assert sandbox.commands.list() == [before]
    cat = sandbox.commands.connect(before.pid)
    cat.send_stdin("still here")
    cat.close_stdin()
    assert cat.wait().stdout == "still here"


def test_a_tag_selects_a_process(envd):
    events = stream(envd, START, shell("exec sleep 300", tag="job"))
    pid = next(events)["event"]["start"]["pid"]
    selector = {"process": {"tag": "job"}}
    assert next(stream(envd, CONNECT, selector))["event"]["start"]["pid"] == pid
    envd.post("/process.Process/SendSignal", json=selector | {"signal": "SIGNAL_SIGTERM"})
    assert next(events)["event"]["end"]["status"] == "signal: terminated"
    assert next(stream(envd, CONNECT, selector))["error"]["code"] == "not_found"


def test_a_process_outlives_its_client_and_keeps_its_result(sandbox):
    first = sandbox.commands.run("read line; echo $line", background=True, stdin=True)
    first.disconnect()
    second = sandbox.commands.connect(first.pid)
    second.send_stdin("later\n")
    assert second.wait().stdout == "later\n"
    assert sandbox.commands.connect(first.pid).wait().exit_code == 0
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(999_999)


@pytest.mark.parametrize("leaves", [True, False], ids=["departed", "stalled"])
def test_one_reader_does_not_hold_back_another(sandbox, envd, leaves):
    def agent_kb():
        return status_kb(sandbox.files.read("/proc/1/status"), "VmRSS")

    other = stream(envd, START, shell("read go; exec yes"))
    selector = {"process": {"pid": next(other)["event"]["start"]["pid"]}}
    events = stream(envd, CONNECT, selector)
    next(events)
    before = agent_kb()
    envd.post("/process.Process/CloseStdin", json=selector)
    next(other)
    if leaves:
        other.close()
    received = 0
    while received < 128 << 20:
        received += len(next(events)["event"]["data"]["stdout"])
    assert agent_kb() - before < 16 << 10


def test_long_output_is_whole_and_in_order(sandbox):
    lines = [str(number) for number in range(1, 2_000_001)]
    whole = sandbox.commands.run("seq 2000000").stdout.split("\n") == [*lines, ""]
    assert whole
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=200)
    whole = "\r\n".join(lines) in type_and_wait(sandbox, terminal, "seq 2000000")
    assert whole


def test_short_commands_pay_no_tcp_delay(server, envd):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    body, seconds = frame({"process": {"cmd": "true"}}), []
    with contextlib.closing(connection):
        connection.connect()
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(100):
            start = time.monotonic()
            connection.request("POST", START, body, dict(envd.headers) | STREAM)
            assert b'"exitCode":0' in connection.getresponse().read()
            seconds.append(time.monotonic() - start)
    # A delayed ACK costs 40 ms however fast the host is.
    assert sorted(seconds)[50] < 0.03


def test_a_deadline_kills_the_shell_but_not_its_server(sandbox):
    """Miles starts its environment server this way, under the SDK's default deadline."""
    script = "sleep 300 > server.log 2>&1 & echo $! > server.pid; wait"
    launcher = sandbox.commands.run(script, background=True, timeout=3)
    launcher.disconnect()
    wait_until(lambda: not sandbox.commands.list())
    assert is_alive(sandbox, sandbox.files.read("server.pid"))


def test_a_deadline_ends_the_stream(sandbox, envd):
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 300", timeout=0.5)
    start, trailer = stream(envd, START, shell("exec sleep 300"), connect_timeout_ms="200")
    assert trailer["error"]["code"] == "deadline_exceeded"
    assert not is_alive(sandbox, start["event"]["start"]["pid"])


def test_a_deadline_on_connect_leaves_the_process(sandbox, envd):
    pid = sandbox.commands.run("sleep 300", background=True).pid
    *_, trailer = stream(envd, CONNECT, {"process": {"pid": pid}}, connect_timeout_ms="200")
    assert trailer["error"]["code"] == "deadline_exceeded"
    assert is_alive(sandbox, pid)


def test_a_silent_command_sends_keepalives(envd):
    events = stream(envd, START, shell("exec sleep 300"), keepalive_ping_interval="1")
    assert [list(next(events)["event"]) for _ in range(3)] == [["start"]] + [["keepalive"]] * 2


def test_a_sandbox_that_dies_ends_its_streams(sandbox):
    sleeper = sandbox.commands.run("sleep 300", background=True)
    sandbox.kill()
    with pytest.raises(SandboxNotRunningException, match="killed or reached its end of life"):
        sleeper.wait()
    for call in (sandbox.commands.list, lambda: sandbox.commands.run("true")):
        with pytest.raises(SandboxNotRunningException):
            call()


def test_concurrent_commands_keep_their_own_output(sandbox):
    with ThreadPoolExecutor(16) as pool:
        results = pool.map(lambda n: sandbox.commands.run(f"echo {n}").stdout, range(64))
    assert list(results) == [f"{n}\n" for n in range(64)]


def test_a_terminal_has_a_size_and_job_control(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "set"}, cwd="/tmp")
    sandbox.pty.send_stdin(terminal.pid, b"stty size > size; sh -c 'touch busy; exec sleep 300'\n")
    wait_until(lambda: sandbox.files.exists("/tmp/busy"))
    sandbox.pty.resize(terminal.pid, PtySize(rows=50, cols=132))
    sandbox.pty.send_stdin(terminal.pid, b"\x03")
    with pytest.raises(InvalidArgumentException):
        sandbox.commands.close_stdin(terminal.pid)
    output = type_and_wait(sandbox, terminal, "echo $A $(cat size) $(stty size)")
    assert "set 24 80 50 132" in output


async def test_the_async_sdk_streams_output_as_it_comes(server):
    async with await AsyncSandbox.create() as sandbox:

        async def answer(text):
            if text == "name?\n":
                await sandbox.commands.send_stdin((await sandbox.commands.list())[0].pid, "Ada\n")

        script = "echo name?; read name; echo hi $name"
        result = await sandbox.commands.run(script, stdin=True, on_stdout=answer)
        assert result.stdout == "name?\nhi Ada\n"


def test_only_the_sandboxes_own_token_opens_it(sandbox, envd):
    with Sandbox.create() as other:
        for token in ("", "wrong", other._envd_access_token):
            headers = {"x-access-token": token}
            replies = [
                envd.post(START, content=frame(shell("touch /tmp/in")), headers=headers | STREAM),
                envd.post("/process.Process/List", json={}, headers=headers),
                envd.get("/files?path=/etc/passwd", headers=headers),
                envd.post("/files?path=/tmp/in", files={"file": b""}, headers=headers),
            ]
            assert [reply.json()["code"] for reply in replies] == [401] * 4
    assert not sandbox.files.exists("/tmp/in")


def test_malformed_calls_are_refused_and_harm_nothing(sandbox, envd):
    bodies = {
        b"": "frame",
        frame(shell("true"))[:-1]: "frame",
        b"\0\0\0\0\1{": "JSON",
        b"\0\xff\xff\xff\xff": "frame",
        frame({}): "process",
        frame(shell("true", colour="red")): "colour",
        frame(shell("true\0")): "NUL",
        frame({"process": {"cmd": "true", "envs": {"A=B": ""}}}): "A=B",
        frame(shell("x" * (4 << 20))): "exceed",
    }
    for body, complaint in bodies.items():
        (trailer,) = unframe([envd.post(START, content=body, headers=STREAM).content])
        assert trailer["error"]["code"] == "invalid_argument", trailer
        assert complaint in trailer["error"]["message"]
    data = {"data": {"input": {"stdin": base64.b64encode(b"x").decode()}}}
    (trailer,) = stream(envd, "/process.Process/StreamInput", data)
    assert "start event" in trailer["error"]["message"]
    for selector in ({}, {"pid": -1}, {"pid": 2**40}):
        reply = envd.post("/process.Process/CloseStdin", json={"process": selector})
        assert (reply.status_code, reply.json()["code"]) == (400, "invalid_argument")
    reply = envd.post("/process.Process/CloseStdin", json={"process": {"pid": 2**32 - 1}})
    assert reply.json()["code"] == "not_found"
    assert envd.post(START, headers={"content-type": "application/grpc"}).status_code == 415
    assert envd.get(START).status_code == 405
    assert envd.post("/init").status_code == 501
    assert sandbox.commands.run("echo well").stdout == "well\n"
