"""What is known of a sandbox after its end, and whose fault a failure was."""

import csv
import json
import re
import secrets
import time
from contextlib import suppress
from urllib.parse import quote, urlencode

import pytest
from e2b import CommandExitException, Sandbox

from aenv_client import Client
from tests.support.client import fork, home_cgroup, output, succeeded
from tests.support.envd import wait_until

HOG = "python3 -c \"b'x' * (400 << 20)\""


def record_of(client, sandbox):
    return succeeded(client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}"))


def kinds(record):
    return record["fault"], [problem["kind"] for problem in record["problems"]]


def by_labels(**labels):
    return {"metadata": urlencode({quote(name): quote(value) for name, value in labels.items()})}


def run_out_of_memory(sandbox):
    with pytest.raises(CommandExitException):
        sandbox.commands.run(HOG)


def command(client, *arguments):
    return client.server.aenv(*arguments, env=client.server.env)


def test_an_episode_that_went_well_leaves_its_times_and_peaks(client):
    sandbox = client.create(metadata={"openenv-tbench2-task": "regex-log"})
    output(sandbox, "head -c 30M /dev/urandom | tee /tmp/disk > /dev/shm/memory")
    assert record_of(client, sandbox)["endedAt"] is None
    output(sandbox, "rm /tmp/disk /dev/shm/memory")
    client.cycle(sandbox)
    sandbox.kill()

    record = record_of(client, sandbox)
    assert (record["task"], record["ending"], kinds(record)) == (
        "regex-log",
        "killed",
        ("none", []),
    )
    assert min(record["peakMemoryBytes"], record["peakDiskBytes"]) >= 30 << 20
    assert min(record[f"{what}Seconds"] for what in ("start", "paused", "cpu")) > 0
    assert any("head -c 30M" in entry["message"] for entry in record["log"])
    for unknown in ("nosuch", "a%00b"):
        assert client.http.get(f"/aenv/v1/records/{unknown}").status_code == 404


def test_kills_for_memory_count_once_across_saves_and_not_for_a_fork(client):
    sandbox = client.create(memory_mb=128)
    run_out_of_memory(sandbox)
    client.cycle(sandbox)
    (child,) = fork(sandbox)
    run_out_of_memory(sandbox)
    sandbox.kill()  # before any sample has seen the second
    record = record_of(client, sandbox)
    assert (record["oomKills"], kinds(record)) == (2, ("sandbox", ["out_of_memory"]))
    assert record["peakMemoryBytes"] >= 128 << 20
    assert kinds(record_of(client, child)) == ("none", [])


def test_a_kill_for_the_hosts_memory_is_the_platforms_fault_also_in_copies(client):
    sandbox, home = client.create(memory_mb=1024), home_cgroup(client.server)
    other = client.create()
    home.limit_memory(200 << 20)
    try:
        run_out_of_memory(sandbox)
    finally:
        home.limit_memory(1 << 50)
    (child,) = fork(sandbox)  # before any sample has seen the kill
    snapshot = sandbox.create_snapshot()
    client.rollback(other, snapshot)
    for each in (sandbox, child, client.create(snapshot.snapshot_id), other):
        assert kinds(record_of(client, each)) == ("platform", ["host_out_of_memory"])


def test_a_kill_for_the_hosts_memory_is_told_from_an_earlier_one_at_the_limit(client):
    sandbox, home = client.create(memory_mb=256), home_cgroup(client.server)
    run_out_of_memory(sandbox)
    assert kinds(record_of(client, sandbox)) == ("sandbox", ["out_of_memory"])
    home.limit_memory(200 << 20)
    try:
        run_out_of_memory(sandbox)
    finally:
        home.limit_memory(1 << 50)
    record = record_of(client, sandbox)
    assert record["oomKills"] == 2
    assert kinds(record) == ("platform", ["host_out_of_memory", "out_of_memory"])


def test_a_full_disk_a_timeout_and_a_crash_are_told_apart(client):
    crashed, home = client.create(), home_cgroup(client.server)
    (machine,) = (home.child(name) for name in home.children() if name.startswith("container-"))
    small = {"image": "localhost/aenv-base", "diskSizeMB": 64, "timeout": 300}
    made = succeeded(client.http.post("/sandboxes-cold", json=small))
    filled = Sandbox.connect(made["sandboxID"], **client.sdk)
    expired = client.create(timeout=1)
    with suppress(CommandExitException):
        filled.commands.run("cat /dev/zero > /tmp/all")
    filled.kill()
    machine.kill()
    wait_until(lambda: not client.listed())
    records = [record_of(client, each) for each in (filled, expired, crashed)]
    assert [(each["ending"], *kinds(each)) for each in records] == [
        ("killed", "sandbox", ["disk_full"]),
        ("timeout", "sandbox", ["timeout"]),
        ("crashed", "platform", ["crashed"]),
    ]


def test_a_resume_that_finds_no_room_is_the_platforms_fault_until_one_succeeds(make_client):
    client = make_client({"AENV_SANDBOXES__MAX_COUNT": "1"})
    sandbox = client.create()
    client.pause(sandbox, "local")
    assert client.post(sandbox, "timeout", timeout=9).is_client_error
    assert kinds(record_of(client, sandbox)) == ("none", [])
    rival = client.create()
    assert client.post(sandbox, "connect", timeout=300).status_code == 429
    assert kinds(record_of(client, sandbox)) == ("platform", ["call_failed"])
    rival.kill()
    assert kinds(record_of(client, sandbox.connect())) == ("none", [])


def test_records_are_searched_by_label_and_counted_by_task(client):
    odd = f"a&b=c %41 \0 <b>{'long' * 2000}{secrets.token_hex()}"
    sandboxes = [
        client.create(metadata={"run": odd, "task": task}, memory_mb=128)
        for task in ("good", "good", "bad\n")
    ]
    client.create(metadata={"run": "other"}).kill()
    run_out_of_memory(sandboxes[2])
    for sandbox in sandboxes:
        sandbox.kill()

    def search(path="", **query):
        return client.http.get(f"/aenv/v1/records{path}", params=by_labels(run=odd) | query)

    first = search(limit=2)
    second = search(limit=2, nextToken=first.headers["x-next-token"])
    found = [record["sandboxID"] for record in first.json() + second.json()]
    assert found == [sandbox.sandbox_id for sandbox in reversed(sandboxes)]
    assert "x-next-token" not in second.headers
    for query, count in (
        ({"fault": "platform,sandbox"}, 1),
        ({"problem": "out_of_memory"}, 1),
        ({"problem": "host_out_of_memory"}, 0),
        ({"task": "good"}, 2),
        ({"endedAfter": first.json()[1]["endedAt"]}, 2),
        ({"endedBefore": first.json()[1]["endedAt"]}, 1),
    ):
        assert len(search(**query).json()) == count, query
    released = "task", "sandboxes", "faults", "problems"
    assert [{name: task[name] for name in released} for task in search("/summary").json()] == [
        {
            "task": "bad\ufffd",
            "sandboxes": 1,
            "faults": {"sandbox": 1},
            "problems": {"out_of_memory": 1},
        },
        {"task": "good", "sandboxes": 2, "faults": {"none": 2}, "problems": {}},
    ]
    for wrong in ({"nextToken": "x"}, {"limit": 1001}, {"fault": "mine"}, {"task": "\0"}):
        assert search(**wrong).status_code == 400, wrong
    assert "verdict" in search(verdict="good").json()["message"]


def test_a_runs_account_counts_episodes_by_verdict_and_is_exported(client):
    labels = {"run": secrets.token_hex(), "task": "=cmd|é漢", "note": 'a,"b"\n\u2028'}
    run = {"run": labels["run"]}

    def printed(*arguments):
        result = command(client, "record", *arguments, "-l", f"run={labels['run']}")
        assert result.returncode == 0, result.stderr
        return result.stdout

    with Client(client.server.url, client.server.api_key) as aenv:
        cursor = aenv.events().cursor
        seed = client.create(metadata=labels | {"aenv.phase": "setup"})
        wrecked, unlucky = fork(seed, 2)
        agent, verifier = (client.create(metadata=labels | {"aenv.trial": "1"}) for _ in range(2))
        aenv.set_phase(wrecked, "agent")
        output(wrecked, "echo wrecking")
        aenv.set_phase(wrecked, "done", no_reward="it is gone")
        aenv.set_phase(unlucky, "done", failure="a 503")
        aenv.set_phase(verifier, "done", no_reward="it hung")
        aenv.kill_run(run)

        total = aenv.summarize_run(labels=run)
        records = aenv.records(labels=run)
        assert (total.sandboxes, total.episodes, total.tampered) == (5, 3, 0)
        assert (total.invalid, total.invalid_causes) == (1, {"interrupted": 1})
        assert (total.forfeited, total.forfeited_causes) == (2, {"no_reward": 2})
        assert total.cpu_seconds == pytest.approx(sum(r.cpu_seconds for r in records), abs=0.01)
        assert min(total.wall_seconds, total.memory_byte_seconds, total.peak_memory_bytes) > 0
        assert total.tasks == aenv.summarize_records(labels=run)
        valid = {each.sandbox_id for each in aenv.records(labels=run, verdict="valid")}
        assert valid == {seed.sandbox_id, agent.sandbox_id}
        ends = {each.sandbox_id: each.verdict for each in aenv.events(cursor).events}
        assert [ends[each.sandbox_id] for each in records] == [each.verdict for each in records]

    assert "1 (interrupted=1)  2 (no_reward=2)" in printed("summary", "-o", "table")
    assert json.loads(printed("summary", "--total", "--verdict", "invalid"))["episodes"] == 1
    assert list(map(json.loads, printed("list", "-o", "jsonl").splitlines())) == [
        each.json for each in records
    ]
    (row,) = csv.DictReader(printed("list", "-o", "csv", "--verdict", "invalid").splitlines())
    assert (row["task"], row["parentID"], row["valid"]) == ("'=cmd|é漢", seed.sandbox_id, "false")
    assert labels.items() <= json.loads(row["metadata"]).items()
    shown = command(client, "record", "show", wrecked.sandbox_id, "-o", "table").stdout
    for line in (
        f"PARENT +{seed.sandbox_id}",
        "VERDICT +forfeited: .*it is gone",
        "PHASE +agent from",
        r"in the phase agent, process \d+: .*echo wrecking",
        "CPU WAIT",
    ):
        assert re.search(line, shown), shown


def test_a_pause_that_lasts_until_the_end_is_no_wall_time(client):
    sandbox = client.create(metadata=(labels := {"run": secrets.token_hex()}))
    sandbox.pause()
    with Client(client.server.url, client.server.api_key) as aenv:
        aenv.set_paused_retention(sandbox, 1)
        wait_until(lambda: aenv.records(labels=labels))
        record, total = aenv.record(sandbox), aenv.summarize_run(labels=labels)
    lived = (record.ended_at - record.started_at).total_seconds()
    assert (record.ending, record.paused_seconds >= 1) == ("retention", True)
    assert total.wall_seconds == pytest.approx(lived - record.paused_seconds, abs=0.01)


def test_a_whole_run_is_listed_paused_resumed_and_killed_by_label(client):
    name = "x&y=\u00e9 %41" + secrets.token_hex()
    run = f"run={name}"
    ours = {client.create(metadata={"run": name}).sandbox_id for _ in range(3)}
    other = client.create(metadata={"run": "other"})

    def states():
        listed = json.loads(command(client, "list", "-l", run).stdout)
        return {row["sandboxID"]: row["state"] for row in listed}

    assert command(client, "pause", "-l", run).stdout.count("Paused") == 3
    assert states() == dict.fromkeys(ours, "paused")
    assert command(client, "resume", "-l", run).stdout.count("Resumed") == 3
    assert states() == dict.fromkeys(ours, "running")
    for wrong in ([], ["-l", "run"], ["-l", run, other.sandbox_id], ["-l", run, "-l", "run=2"]):
        assert command(client, "delete", *wrong).returncode == 2
    assert client.http.post("/aenv/v1/runs/kill", json={"metadata": {}}).status_code == 400
    assert command(client, "delete", "-l", run).returncode == 0
    assert client.listed() == {other.sandbox_id}

    listed = json.loads(command(client, "record", "list", "-l", run, "--since", "600").stdout)
    assert {row["sandboxID"] for row in listed} == ours
    summary = command(client, "record", "summary", "-l", run, "-o", "table").stdout
    assert summary.splitlines()[1].split()[:5] == ["base", "3", "0", "0", "3"]
    assert "it was killed" in command(client, "record", "show", min(ours), "-o", "table").stdout


@pytest.mark.large
def test_records_outlast_the_server_until_their_retention_passes(make_client):
    client = make_client()
    ended, living, lost = (client.create(memory_mb=128) for _ in range(3))
    ended.kill()
    for sandbox in (living, lost):
        run_out_of_memory(sandbox)
        record_of(client, sandbox)
        sandbox.set_timeout(300)  # behind the write of what was found
    unrenewed = client.create(timeout=1)
    client.server.kill()
    time.sleep(1)
    client.server.start()
    wait_until(lambda: unrenewed.sandbox_id not in client.listed())
    assert kinds(record_of(client, unrenewed)) == ("sandbox", ["timeout"])
    record = record_of(client, living)
    assert kinds(record) == ("sandbox", ["out_of_memory"])
    assert record["oomKills"] == 1
    assert "it was killed" in client.http.get(f"/v2/sandboxes/{ended.sandbox_id}/logs").text
    living.kill()

    client.server.kill()
    home_cgroup(client.server).remove()  # as a reboot does
    client.server.settings["AENV_HISTORY__RECORD_SECONDS"] = "3"
    client.server.start()
    assert kinds(record_of(client, lost)) == ("platform", ["node_lost", "out_of_memory"])
    wait_until(lambda: not client.http.get("/aenv/v1/records").json())
