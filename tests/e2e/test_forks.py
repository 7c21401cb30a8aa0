"""Forks: children that share a past and nothing else."""

import json
import socket
import subprocess
import time

import pytest
from e2b import AsyncSandbox, RateLimitException, Sandbox, Template

from tests.support.client import fork, last_words, open_terminal, output, succeeded
from tests.support.envd import envd_client, wait_until


@pytest.mark.parametrize("tier", [None, "frozen", "local"])
def test_children_start_alike_and_go_their_own_ways(client, tier):
    parent = client.create(metadata={"group": "a"})
    state = client.hold_state(parent)
    terminal = open_terminal(parent, envs={"KEPT": "yes"})
    if tier:
        client.pause(parent, tier)
    children = fork(parent, 3)
    assert parent.is_running() == (not tier)
    family = [parent.connect(), *children]

    for changes, sandbox in enumerate(family):
        assert client.ask(sandbox) == state
        for _ in range(changes):
            client.ask(sandbox, "change")
    for changes, sandbox in enumerate(family):
        seen = client.ask(sandbox)
        assert (seen["changes"], seen["changes on disk"]) == (changes, changes)
        assert output(sandbox, "echo $E2B_SANDBOX_ID") == sandbox.sandbox_id
        assert sandbox.get_info().metadata == {"group": "a"}
        assert "=yes=" in last_words(sandbox, terminal, "echo =$KEPT=")
    assert len({sandbox._envd_access_token for sandbox in family}) == len(client.listed()) == 4
    with envd_client(children[0]) as envd:
        theirs = {"x-access-token": parent._envd_access_token}
        assert envd.post("/process.Process/List", json={}, headers=theirs).status_code == 401


async def test_the_async_sdk(client):
    parent = await AsyncSandbox.create(**client.sdk)
    await parent.files.write("note", "kept")
    (child,) = await parent.fork(timeout=60)
    assert await child.pause()
    snapshot = await (await child.connect()).create_snapshot()
    copy = await AsyncSandbox.create(snapshot.snapshot_id, **client.sdk)
    assert await copy.files.read("note") == "kept"


@pytest.mark.parametrize("count", [20, pytest.param(100, marks=pytest.mark.large)])
def test_one_call_makes_many_children(client, count):
    parent = client.create()
    parent.files.write("/dev/shm/note", "kept")
    client.pause(parent, "local")
    results = succeeded(client.post(parent, "fork", count=count, timeout=300))
    assert [result.get("error") for result in results] == [None] * count
    assert {result["sandbox"]["startedBy"] for result in results} == {"restore"}
    client.expect_machines(count)
    for result in results:
        with Sandbox.connect(result["sandbox"]["sandboxID"], **client.sdk) as child:
            assert child.files.read("/dev/shm/note") == "kept"


def test_children_expire_by_their_own_timeout(client):
    parent = client.create()
    parent.fork(count=2, timeout=1)
    wait_until(lambda: client.listed() == {parent.sandbox_id})


def test_a_caller_that_leaves_a_fork_leaves_no_child(client):
    parent = client.create()
    with client.begin(parent, "fork", count=50, timeout=3600):
        wait_until(lambda: len(client.listed()) > 1)
    wait_until(lambda: client.listed() == {parent.sandbox_id})
    client.expect_machines(1)
    assert output(parent, "echo ok") == "ok"


@pytest.mark.large
def test_on_a_full_node_each_child_has_its_own_result(make_client):
    client = make_client({"AENV_SANDBOXES__MAX_COUNT": "3"})
    parent = client.create()
    for fitting in (2, 0):
        results = parent.fork(count=5, timeout=300)
        children = [result for result in results if isinstance(result, Sandbox)]
        assert [output(child, "echo ok") for child in children] == ["ok"] * fitting
        assert sum(isinstance(result, RateLimitException) for result in results) == 5 - fitting
        client.expect_machines(3)


def test_children_and_restores_keep_the_egress_rule(make_client):
    shown = json.loads(subprocess.check_output(["ip", "-4", "-json", "address"]))
    link = next(link for link in shown if not link["ifname"].startswith(("lo", "aenv")))
    address = link["addr_info"][0]["local"]  # this host's own, where the test listens
    client = make_client({"AENV_NETWORK__ALLOWED_PRIVATE_RANGES": json.dumps([f"{address}/32"])})
    parents = {is_open: client.create(allow_internet_access=is_open) for is_open in (False, True)}

    with socket.create_server((address, 0)) as listener:
        dial = f"(exec 3<> /dev/tcp/{address}/{listener.getsockname()[1]}) && echo reached; true"
        for is_open, parent in parents.items():
            (child,) = fork(parent)
            client.cycle(parent)
            (rolled_back,) = fork(parent)
            client.rollback(rolled_back, parents[not is_open].create_snapshot())
            for sandbox in (parent, child, rolled_back):
                assert (output(sandbox, dial) == "reached") == is_open
                assert sandbox.get_info().allow_internet_access == is_open


def test_deleting_a_parent_harms_no_child(make_client):
    client = make_client({"AENV_SNAPSHOTS__COLLECT_SECONDS": "0.2"})
    client.build(Template().from_template("base").run_cmd("echo built > ~/origin"), "origin")
    parent = client.create("origin")
    state = client.hold_state(parent)
    snapshot = parent.create_snapshot()
    forked, paused, copy = *fork(parent, 2), client.create(snapshot.snapshot_id)
    later = copy.create_snapshot()
    client.pause(paused, "store")

    parent.kill()
    for template in (snapshot.snapshot_id, "origin"):
        assert Sandbox.delete_snapshot(template, **client.sdk)
    time.sleep(2)  # several collections
    for sandbox in (forked, paused.connect(), copy, client.create(later.snapshot_id)):
        client.cycle(sandbox)
        assert client.ask(sandbox) == state
        assert sandbox.files.read("origin") == "built\n"
