"""Paused sandboxes that resume on traffic."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import SandboxNotRunningException

from tests.support.client import WEB_PORT, output, start_web, websocket
from tests.support.envd import envd_client


@pytest.fixture
def sleeper(client):
    sandbox = client.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("/tmp/note", "kept")
    return sandbox


@pytest.mark.parametrize("tier", ["frozen", "local"])
def test_each_kind_of_traffic_wakes_it(client, sleeper, tier):
    assert sleeper.get_info().lifecycle["auto_resume"]
    start_web(sleeper)

    def echo():
        with websocket(client.server, sleeper) as connection:
            assert connection.recv(30) == "hello"
            connection.send("kept")
            return connection.recv(30)

    for call in (
        lambda: output(sleeper, "cat /tmp/note"),
        lambda: sleeper.files.read("/tmp/note"),
        lambda: httpx.get(sleeper.download_url("/tmp/note"), timeout=60).text,
        lambda: client.get(sleeper, WEB_PORT, "/kept").json()["path"][1:],
        echo,
    ):
        client.pause(sleeper, tier)
        assert call() == "kept"
        assert client.info(sleeper)["state"] == "running"


def test_many_callers_wake_it_once(client, sleeper):
    client.pause(sleeper, "local")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: output(sleeper, "echo >> /tmp/calls"), range(8)))
    assert sleeper.files.read("/tmp/calls") == "\n" * 8
    client.expect_machines(1)


def test_a_wrong_token_or_signature_does_not_wake_it(client, sleeper):
    signed = httpx.URL(sleeper.download_url("/tmp/note"))
    sleeper.pause()
    wrong = {"x-access-token": "wrong"}
    with envd_client(sleeper) as envd:
        replies = [
            envd.post("/process.Process/List", json={}, headers=wrong),
            envd.get("/files?path=/tmp/note", headers=wrong),
            envd.get("/files?path=/tmp/note&signature=wrong"),
            httpx.get(signed.copy_set_param("path", "/tmp/other")),
        ]
    assert [reply.status_code for reply in replies] == [401] * 4
    assert client.info(sleeper)["state"] == "paused"


def test_what_a_pause_cuts_off_does_not_undo_it(client, sleeper):
    command = sleeper.commands.run("sleep 300", background=True)
    sleeper.commands.run("truncate -s 1G /tmp/large")
    download = sleeper.files.read("/tmp/large", format="stream")
    next(download)
    sleeper.pause()
    with pytest.raises(SandboxNotRunningException):
        command.wait()
    with pytest.raises((SandboxNotRunningException, httpx.TransportError)):
        for _ in download:
            pass
    assert not sleeper.is_running()
    assert not sleeper.pause(strict=True)
    assert client.info(sleeper)["state"] == "paused"


def test_traffic_never_reboots_it(client, sleeper):
    sleeper.pause(mode="filesystem")
    with pytest.raises(SandboxNotRunningException, match="it is paused"):
        sleeper.commands.run("true")
    assert client.get(sleeper, WEB_PORT, "/").status_code == 502
    assert sleeper.connect().files.read("/tmp/note") == "kept"
