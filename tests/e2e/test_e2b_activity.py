"""Metrics and logs of sandboxes."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from e2b import CommandExitException, TimeoutException

from tests.support.client import succeeded
from tests.support.envd import wait_until

MIB = 1 << 20


def logs(client, sandbox, **query):
    return succeeded(client.http.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs", params=query))[
        "logs"
    ]


def test_metrics_show_what_the_sandbox_uses(client):
    sandbox = client.create(cpu_count=1, memory_mb=512)
    first = sandbox.get_metrics()[-1]
    assert (first.cpu_count, first.mem_total) == (1, 512 * MIB)
    assert 9000 * MIB < first.disk_total <= 10240 * MIB

    sandbox.commands.run("head -c 40M /dev/zero > data; sync")
    busy = "heap = b'x' * (100 << 20)\nwhile True: pass"
    sandbox.commands.run(f'python3 -c "{busy}"', background=True)

    def shows_it():
        last = sandbox.get_metrics()[-1]
        return last.mem_used > 100 * MIB and last.cpu_used_pct > 10

    wait_until(shows_it)
    last = sandbox.get_metrics()[-1]
    assert 40 * MIB <= last.disk_used - first.disk_used < 45 * MIB
    assert last.mem_used < 150 * MIB
    assert last.mem_cache >= 40 * MIB


def test_metrics_are_taken_unasked_and_outlast_a_pause(make_client):
    client = make_client({"AENV_SANDBOXES__METRICS_SECONDS": "0.1"})
    sandbox = client.create()
    time.sleep(1)
    asked_at = datetime.now(UTC)
    client.pause(sandbox, "local")

    while_paused = sandbox.get_metrics()
    assert while_paused[0].timestamp < asked_at
    sandbox.connect()
    wait_until(lambda: len(sandbox.get_metrics()) > len(while_paused))

    assert sandbox.get_metrics()[: len(while_paused)] == while_paused
    assert sandbox.get_metrics(end=asked_at - timedelta(hours=1)) == []
    assert sandbox.get_metrics(start=asked_at + timedelta(hours=1)) == []


def test_the_latest_metrics_come_for_several_sandboxes_and_from_envd(client):
    one, two = client.create(cpu_count=1), client.create(cpu_count=2, envs={"A": "b"})
    ids = f"{one.sandbox_id},{two.sandbox_id},absent"

    found = succeeded(client.http.get("/sandboxes/metrics", params={"sandbox_ids": ids}))

    counts = {name: metric["cpuCount"] for name, metric in found["sandboxes"].items()}
    assert counts == {one.sandbox_id: 1, two.sandbox_id: 2}
    route = {"E2b-Sandbox-Id": two.sandbox_id, "X-Access-Token": two._envd_access_token}
    assert succeeded(client.http.get("/metrics", headers=route))["mem_total_mib"] == 1024
    variables = succeeded(client.http.get("/envs", headers=route))
    assert (variables["A"], variables["E2B_SANDBOX_ID"]) == ("b", two.sandbox_id)
    assert client.http.get("/envs", headers=route | {"X-Access-Token": "x"}).status_code == 401


def test_the_log_tells_a_sandboxs_life_also_after_its_end(client):
    sandbox = client.create()
    with pytest.raises(CommandExitException):
        sandbox.commands.run("exit 3")
    with pytest.raises(TimeoutException):
        sandbox.commands.run("exec sleep 60", timeout=1)
    sandbox.commands.run("sleep 0.2", background=True).disconnect()
    wait_until(lambda: len(logs(client, sandbox)) == 7)
    sandbox.pause()
    sandbox.connect()
    sandbox.kill()

    entries = logs(client, sandbox)

    events = [entry["fields"]["event"] for entry in entries]
    assert sorted(events[1:7]) == ["command"] * 3 + ["exit"] * 3
    assert [events[0], *events[7:]] == ["started", "paused", "resumed", "ended"]
    assert entries[1]["message"].endswith("runs /bin/bash -l -c 'exit 3'")
    assert entries[-1]["message"] == "The sandbox ended: it was killed"
    warnings = [entry["message"].split(" ", 2)[2] for entry in logs(client, sandbox, level="warn")]
    assert warnings == ["exited with 3", "was killed at its deadline"]
    assert logs(client, sandbox, search="exit 3") == [entries[1]]
    assert logs(client, sandbox, direction="backward", limit=2) == entries[:-3:-1]
    older = succeeded(client.http.get(f"/sandboxes/{sandbox.sandbox_id}/logs"))
    assert [line["line"] for line in older["logs"]] == [entry["message"] for entry in entries]
    assert client.http.get("/v2/sandboxes/absent/logs").status_code == 404


def test_a_cursor_leads_through_a_log_that_keeps_its_end(client):
    sandbox = client.create()
    for number in range(110):
        sandbox.commands.run(f"true {number} {'x' * 1000}")

    entries, cursor = [], 0
    while page := logs(client, sandbox, cursor=cursor, limit=7):
        entries += page
        cursor = round(datetime.fromisoformat(page[-1]["timestamp"]).timestamp() * 1000) + 1

    assert entries == logs(client, sandbox)
    assert len(entries) == 200
    assert "true 109 x" in entries[-2]["message"]
    assert max(len(entry["message"]) for entry in entries) < 400
