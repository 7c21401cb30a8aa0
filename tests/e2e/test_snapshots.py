"""Snapshots of sandboxes, rollbacks to them, and warm templates."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox, SandboxException, SandboxNotRunningException, Template, wait_for_file

from tests.support.client import (
    STATE_PORT,
    SUPPORT,
    WEB_PORT,
    fork,
    output,
    route,
    start_web,
    succeeded,
    websocket,
)
from tests.support.envd import wait_until


@pytest.fixture
def name():
    return f"team/s-{uuid.uuid4().hex}"


def listed(client, **options):
    paginator, pages = Sandbox.list_snapshots(**client.sdk, **options), []
    while paginator.has_next:
        pages.append([snapshot.snapshot_id for snapshot in paginator.next_items()])
    return pages


@pytest.mark.parametrize("tier", [None, "frozen", "local"])
def test_a_snapshot_is_a_template_of_that_moment(client, tier):
    sandbox = client.create()
    state = client.hold_state(sandbox)
    if tier:
        client.pause(sandbox, tier)
    snapshot, disk_only = sandbox.create_snapshot(), sandbox.create_snapshot(mode="filesystem")
    assert sandbox.is_running() == (not tier)
    client.ask(sandbox.connect(), "change")
    sandbox.kill()

    for _ in range(2):
        copy = client.create(snapshot.snapshot_id)
        assert (client.ask(copy), client.info(copy)["startedBy"]) == (state, "restore")
        client.ask(copy, "change")
    booted = client.create(disk_only.snapshot_id, memory_mb=256)
    assert booted.files.exists("/tmp/holding")
    assert client.get(booted, STATE_PORT, "/show").status_code == 502
    with pytest.raises(SandboxException, match=r"400.*only at that size"):
        client.create(snapshot.snapshot_id, memory_mb=256)


def test_streams_and_connections_go_on_through_snapshots(client):
    sandbox = client.create()
    start_web(sandbox)
    counting = "n=0; until test -e stop; do echo $((n += 1)); done; echo $n"
    counter = sandbox.commands.run(counting, background=True, timeout=0)
    cat = sandbox.commands.run("cat", background=True, stdin=True, timeout=0)
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched")
    with (
        ThreadPoolExecutor() as threads,
        websocket(client.server, sandbox) as connection,
        client.http.stream("GET", "/events", headers=route(sandbox)) as reply,
    ):
        counted, events = threads.submit(counter.wait), filter(None, reply.iter_lines())
        try:
            assert (connection.recv(30), next(events)) == ("hello", "data: 0")
            for turn, branch in enumerate([sandbox.create_snapshot, lambda: fork(sandbox)] * 2, 1):
                branching = threads.submit(branch)
                cat.send_stdin(f"{turn}\n")
                connection.send(str(turn))
                assert client.get(sandbox, WEB_PORT, "/tick").status_code == 204
                for child in branching.result() if turn % 2 == 0 else []:
                    child.kill()
                branching.result()
                sandbox.files.make_dir(f"watched/{turn}")
                assert (connection.recv(30), next(events)) == (str(turn), f"data: {turn}")
        finally:
            sandbox.files.write("stop", "")
    *lines, total = map(int, counted.result().stdout.split())
    is_whole = lines == list(range(1, total + 1))
    assert is_whole
    cat.close_stdin()
    assert cat.wait().stdout == "1\n2\n3\n4\n"
    assert {event.name for event in watcher.get_new_events()} == set("1234")


def test_names_listing_and_deleting(client, name):
    sandbox, other = client.create(), client.create()
    unnamed = sandbox.create_snapshot()
    sandbox.create_snapshot(name)
    tagged = sandbox.create_snapshot(f"{name}:v2")
    other.files.write("mark", "")
    named = other.create_snapshot(name)
    a, b, c = (snapshot.snapshot_id for snapshot in (unnamed, tagged, named))
    assert (unnamed.names, tagged.names, c) == ([], [f"{name}:v2"], f"{name}:default")
    assert client.create(name).files.exists("mark")
    assert not client.create(b).files.exists("mark")

    assert listed(client, limit=3)[0] == [c, b, a]
    assert listed(client, sandbox_id=sandbox.sandbox_id, limit=1) == [[b], [a]]
    assert listed(client, name=name) == [[c, b]]
    assert listed(client, name=f"{name}:v2") == [[b]]
    assert listed(client, name="missing") == [[]]

    for gone in (a, b):
        assert [Sandbox.delete_snapshot(gone, **client.sdk) for _ in range(2)] == [True, False]
        with pytest.raises(SandboxException, match="404"):
            client.create(gone)
    assert listed(client, name=name) == [[c]]
    assert Sandbox.delete_snapshot(name, **client.sdk)
    assert not Template.exists(name, **client.sdk)


@pytest.mark.parametrize(("action", "sandboxes"), [("snapshots", 1), ("fork", 2)])
def test_a_repeat_with_the_same_key_makes_nothing_more(client, name, action, sandboxes):
    sandbox = client.create()

    def call(body):
        path = f"/sandboxes/{sandbox.sandbox_id}/{action}"
        return client.http.post(path, json=body, headers={"idempotency-key": name})

    with ThreadPoolExecutor() as threads:
        first, *others = map(succeeded, threads.map(call, [{}] * 3))
    assert others == [first] * 2
    assert len(client.listed()) == sandboxes
    assert call({"name": "other"} if action == "snapshots" else {"count": 2}).status_code == 409


def test_a_build_continues_from_a_snapshot(client, name):
    sandbox = client.create(envs={"KEPT": "yes"})
    sandbox.commands.run("echo sandbox > ~/story; sudo rm /etc/debian_version")
    base = Template().from_template(sandbox.create_snapshot().snapshot_id)
    client.build(base.run_cmd("echo build >> ~/story"), name)
    built = client.create(name)
    assert output(built, "cat ~/story; echo $KEPT").split() == ["sandbox", "build", "yes"]
    assert not built.files.exists("/etc/debian_version")


@pytest.mark.parametrize("tier", [None, "frozen", "local"])
def test_a_rollback_keeps_the_id_and_the_token(client, tier):
    sandbox = client.create(metadata={"kept": "yes"})
    state = client.hold_state(sandbox)
    snapshot = sandbox.create_snapshot()
    for _ in range(2):
        client.ask(sandbox, "change")
        later = sandbox.commands.run("sleep 300", background=True)
        if tier:
            client.pause(sandbox, tier)
        info = client.rollback(sandbox, snapshot)
        assert (info["sandboxID"], info["state"]) == (sandbox.sandbox_id, "running")
        assert info["metadata"] == {"kept": "yes"}
        with pytest.raises(
            SandboxNotRunningException, match="is paused:" if tier else "was rolled back:"
        ):
            later.wait()
        assert client.ask(sandbox) == state
        assert sandbox.commands.list() == []
    client.expect_machines(1)


@pytest.mark.parametrize("cause", ["is paused", "was rolled back"])
def test_a_request_to_a_port_learns_what_cut_it_off(client, cause):
    sandbox = client.create()
    mute = "import socket; held = socket.create_server(('', 9000)); open('up', 'w')"
    mute += "; asked = held.accept(); open('asked', 'w'); held.accept()"
    sandbox.commands.run(f'python3 -c "{mute}"', background=True)
    wait_until(lambda: sandbox.files.exists("up"))
    with ThreadPoolExecutor() as threads:
        request = threads.submit(client.get, sandbox, 9000, "/")
        wait_until(lambda: sandbox.files.exists("asked"))
        if cause == "is paused":
            sandbox.pause()
        else:
            succeeded(client.post(sandbox, "rollback", snapshotID="base"))
    assert request.result().status_code == 502
    assert request.result().json()["message"].endswith(f"was not found: it {cause}")


def test_a_warm_template_runs_its_start_command_once_at_build(make_client):
    client = make_client({"AENV_POOL__MAX_TOTAL": "4"})
    template = (
        Template(SUPPORT)
        .from_template("base")
        .copy("guest_state.py", "/opt/")
        .set_start_cmd(
            f"echo >> /tmp/starts; exec python3 /opt/guest_state.py {STATE_PORT} 4",
            wait_for_file("/tmp/holding"),
        )
    )
    client.build(template, "warm")
    first = client.create("warm")
    state = client.ask(first)
    assert client.info(first)["startedBy"] == "restore"
    client.ask(first, "change")

    def comes_from_the_pool():
        with client.create("warm", envs={"OWN": "yes"}) as sandbox:
            assert client.ask(sandbox) == state
            assert output(sandbox, "wc -l < /tmp/starts; echo $OWN").split() == ["1", "yes"]
            return client.info(sandbox)["startedBy"] == "pool"

    wait_until(comes_from_the_pool)
    client.cycle(first)
    assert client.ask(first)["changes"] == 1

    smaller = client.create("warm", memory_mb=256)
    assert client.info(smaller)["startedBy"] == "boot"
    assert client.ask(smaller)["secret"] != state["secret"]
    assert smaller.files.read("/tmp/starts") == "\n"


def test_a_warm_template_follows_the_nodes_resolver_every_time(make_client):
    client = make_client()
    client.build(Template().from_template("base").set_start_cmd("sleep 600", "true"), "warm")
    client.server.stop()
    client.server.settings["AENV_NETWORK__DNS_SERVERS"] = '["192.0.2.53"]'
    client.server.start()
    for _ in range(2):
        sandbox = client.create("warm")
        assert client.info(sandbox)["startedBy"] == "restore"
        assert "192.0.2.53" in sandbox.files.read("/etc/resolv.conf")
