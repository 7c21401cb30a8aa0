"""Pause and resume: what survives, the tiers, and what a paused sandbox answers."""

import os
import signal
import time
from contextlib import suppress
from datetime import UTC, datetime

import httpx
import pytest
from e2b import (
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
    ServiceBusyException,
    TimeoutException,
)

from tests.support import leaks
from tests.support.client import (
    TIERS,
    WEB_PORT,
    last_words,
    open_terminal,
    output,
    route,
    start_web,
    succeeded,
)
from tests.support.envd import wait_until


@pytest.mark.parametrize("tier", TIERS)
def test_processes_terminals_files_and_connections_survive(client, tier):
    sandbox = client.create()
    state = client.hold_state(sandbox)
    terminal = open_terminal(sandbox)
    sandbox.pty.send_stdin(terminal, b"KEPT=in-the-shell; touch /dev/shm/typed\n")
    wait_until(lambda: sandbox.files.exists("/dev/shm/typed"))
    reader = sandbox.commands.run("read line; echo got $line", background=True, stdin=True)

    client.pause(sandbox, tier)
    client.expect_machines(1 if tier == "frozen" else 0)
    sandbox.connect()

    assert client.ask(sandbox) == state
    assert sandbox.files.exists("/dev/shm/typed")
    assert "=in-the-shell=" in last_words(sandbox, terminal, "echo =$KEPT=")
    attached = sandbox.commands.connect(reader.pid)
    sandbox.commands.send_stdin(reader.pid, "this\n")
    assert attached.wait().stdout == "got this\n"


def test_statuses_and_info(client):
    running, sandbox = client.create(), client.create()

    def shown(*names):
        info = client.info(sandbox)
        return [info[name] for name in names]

    def listed(*states):
        pages = Sandbox.list(SandboxQuery(state=list(states) or None), **client.sdk)
        return [info.sandbox_id for info in pages.next_items()]

    assert shown("pauseTier", "pauseProblem", "startedBy") == [None, None, "boot"]
    assert client.post(sandbox, "wait", tier="local").status_code == 409
    assert client.post(sandbox, "resume").status_code == 409
    assert (sandbox.pause(), sandbox.pause()) == (True, False)
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert shown("pauseTier", "pauseProblem") == ["frozen", None]
    assert listed() == [sandbox.sandbox_id, running.sandbox_id]
    assert listed(SandboxState.PAUSED) == [sandbox.sandbox_id]
    assert listed(SandboxState.RUNNING) == [running.sandbox_id]
    assert [item["sandboxID"] for item in client.http.get("/sandboxes").json()] == [
        running.sandbox_id
    ]
    with pytest.raises(SandboxNotFoundException):
        sandbox.set_timeout(60)
    statuses = [client.post(sandbox, "connect", timeout=60).status_code for _ in range(2)]
    assert statuses == [201, 200]

    client.pause(sandbox, "local")
    reply = client.post(sandbox, "resume", timeout=1000, autoPause=False)
    assert (reply.status_code, reply.json()["startedBy"]) == (201, "restore")
    assert shown("state", "pauseTier") == ["running", None]
    assert 900 < (sandbox.get_info().end_at - datetime.now(UTC)).total_seconds() <= 1000


def test_traffic_is_told_that_the_sandbox_is_paused(client):
    sandbox = client.create()
    start_web(sandbox)
    sleeper = sandbox.commands.run("sleep 300", background=True)
    watcher = sandbox.files.watch_dir("/tmp")
    with client.http.stream("GET", "/events", headers=route(sandbox)) as events:
        lines = events.iter_lines()
        assert next(lines) == "data: 0"
        sandbox.pause()
        with pytest.raises(httpx.TransportError):
            list(lines)

    assert not sandbox.is_running()
    for call in (sleeper.wait, sandbox.commands.list, lambda: sandbox.files.read("/etc/passwd")):
        with pytest.raises(SandboxNotRunningException, match="was not found: it is paused:"):
            call()
    reply = client.get(sandbox, WEB_PORT, "/")
    assert (reply.status_code, "was not found: it is paused" in reply.text) == (502, True)
    sandbox.connect()
    with pytest.raises(SandboxException, match=r"a pause.* ends watchers"):
        watcher.get_new_events()


def test_the_tiers_follow_by_themselves(make_client):
    client = make_client({"AENV_PAUSE__FROZEN_SECONDS": "0.5"})
    sandbox = client.create()
    state = client.hold_state(sandbox)
    sandbox.set_timeout(2)
    sandbox.pause()
    wait_until(lambda: client.info(sandbox)["pauseTier"] == "store", seconds=200)
    client.expect_machines(0)

    client.server.stop()
    for file in (client.server.home / "volume/files").iterdir():
        file.unlink()
    client.server.start()
    assert client.ask(sandbox.connect()) == state


def test_a_frozen_sandbox_does_nothing_and_its_time_limits_stand_still(client):
    sandbox = client.create()
    ticking = "while true; do echo >> ticks; sleep 0.1; done"
    pid = sandbox.commands.run(ticking, background=True, timeout=3).pid
    for tier in ("frozen", "local"):
        client.pause(sandbox, tier)
        time.sleep(3.5)
        sandbox.connect()
    attached = sandbox.commands.connect(pid)
    with pytest.raises(TimeoutException, match="killed at its deadline"):
        attached.wait()
    assert len(sandbox.files.read("ticks")) < 50


@pytest.mark.parametrize("mode", ["full", "filesystem"])
def test_a_pause_on_timeout_keeps_every_acknowledged_write(client, mode):
    sandbox = client.create(timeout=2, lifecycle={"on_timeout": {"action": "pause", "mode": mode}})
    assert sandbox.get_info().lifecycle["on_timeout"] == "pause"
    acknowledged = []
    with suppress(SandboxNotRunningException):
        while True:
            name = str(len(acknowledged))
            sandbox.files.write(f"out/{name}", name)
            sandbox.commands.run(f"echo {name} >> log")
            acknowledged.append(name)
    wait_until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    succeeded(client.post(sandbox, "wait", tier="local"))
    sandbox.connect()
    assert acknowledged
    assert sandbox.files.read("log").split()[: len(acknowledged)] == acknowledged
    assert [sandbox.files.read(f"out/{name}") for name in acknowledged] == acknowledged


@pytest.mark.parametrize(
    ("mode", "tier", "on_resume"),
    [
        ("filesystem", "frozen", "restore"),
        ("filesystem", "store", "restore"),
        ("full", "frozen", "reboot"),
        ("full", "local", "reboot"),
    ],
)
def test_without_memory_only_the_disk_is_kept(client, mode, tier, on_resume):
    sandbox = client.create(envs={"KEPT": "yes"})
    sandbox.commands.run("sleep 300", background=True)
    sandbox.commands.run("echo unsynced > note; touch /dev/shm/gone")
    client.pause(sandbox, tier, mode=mode)
    sandbox.connect(on_resume=on_resume)
    assert sandbox.commands.list() == []
    assert output(sandbox, "cat note; echo $KEPT; ls /dev/shm") == "unsynced\nyes"
    assert client.info(sandbox)["startedBy"] == "boot"
    client.expect_machines(1)


def test_a_strict_pause_needs_an_agent_that_answers(client):
    sandbox = client.create()
    (agent,) = leaks.init_pids(client.server.home)
    os.kill(agent, signal.SIGSTOP)
    try:
        with pytest.raises(ServiceBusyException, match="does not answer"):
            sandbox.pause(strict=True, retries=0)
    finally:
        os.kill(agent, signal.SIGCONT)
    assert output(sandbox, "echo ok") == "ok"
    assert (sandbox.pause(strict=True), sandbox.pause(strict=True)) == (True, False)


def test_an_idempotency_key_outlasts_a_pause(client):
    sandbox = client.create(idempotency_key="paused")
    sandbox.pause()
    assert client.create(idempotency_key="paused").sandbox_id == sandbox.sandbox_id


def test_frozen_sandboxes_go_to_disk_to_make_room(make_client):
    client = make_client({"AENV_SANDBOXES__MAX_COUNT": "2"})
    older, newer = client.create(), client.create()
    state = client.hold_state(older)
    older.pause()
    newer.pause()
    first = client.create()
    assert client.info(older)["pauseTier"] != "frozen"
    assert client.info(newer)["pauseTier"] == "frozen"
    client.create()
    client.expect_machines(2)

    with pytest.raises(RateLimitException, match="takes no more"):
        older.connect(retries=0)
    assert "takes no more" in client.info(older)["pauseProblem"]
    first.kill()
    assert client.ask(older.connect()) == state


def test_limits_may_add_up_to_the_overcommit_ratio(make_client):
    client = make_client({"AENV_SANDBOXES__MEMORY_OVERCOMMIT": "2"})
    host_mb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
    large = {"memory_mb": host_mb * 6 // 10, "retries": 0}
    first, *_ = [client.create(**large) for _ in range(3)]
    with pytest.raises(RateLimitException, match="2 times the host's memory"):
        client.create(**large)
    first.pause()
    assert client.create(**large).is_running()
    assert client.info(first)["pauseTier"] != "frozen"
