"""Pauses and snapshots that meet trouble: a clear error, a true state, and no lost copy."""

import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from e2b import SandboxException, SandboxState

from tests.support.client import output, start_traced, succeeded
from tests.support.envd import wait_until

DELAYS = [0, 0.005, 0.02, 0.05, 0.1, 0.2]


def expect_gone(client, sandbox):
    assert client.http.get(f"/sandboxes/{sandbox.sandbox_id}").status_code == 404


def test_what_cannot_be_saved_is_named_and_the_sandbox_goes_on(client):
    sandbox = client.create()
    state = client.hold_state(sandbox)
    pid = start_traced(sandbox)
    for call in (sandbox.create_snapshot, sandbox.fork):
        with pytest.raises(SandboxException, match=r"^422.*trace") as failure:
            call()
        assert "python3" in str(failure.value)
        assert pid in str(failure.value)
        assert client.ask(sandbox) == state
    sandbox.create_snapshot(mode="filesystem")

    assert sandbox.pause()
    assert client.post(sandbox, "wait", tier="local").status_code == 422
    info = client.info(sandbox)
    assert (info["pauseTier"], "trace" in info["pauseProblem"]) == ("frozen", True)
    assert client.ask(sandbox.connect()) == state
    sandbox.commands.run(f"kill -9 {pid} $(ps -o ppid= {pid})")
    client.cycle(sandbox)
    assert client.ask(sandbox) == state


@pytest.fixture
def small_store(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=600m", "aenv-test", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def fill(folder):
    with (folder / "filler").open("wb") as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(folder).free)
    return folder / "filler"


def test_a_full_store_keeps_a_pause_on_the_node_and_says_so(small_store, make_client):
    client = make_client({"AENV_PLUGINS__FILESYSTEM__PATH": f"{small_store}/store"})
    sandbox = client.create()
    client.pause(sandbox, "store")
    filler = fill(small_store)
    state = client.hold_state(sandbox.connect())
    for _ in range(2):
        assert client.ask(sandbox.connect()) == state
        assert sandbox.pause()
        refusal = client.post(sandbox, "wait", tier="store")
        assert (refusal.status_code, "space" in refusal.text) == (507, True), refusal.text
        info = client.info(sandbox)
        assert (info["pauseTier"], "space" in info["pauseProblem"]) == ("local", True)
    filler.unlink()
    wait_until(lambda: client.info(sandbox)["pauseTier"] == "store", seconds=120)
    assert client.info(sandbox)["pauseProblem"] is None
    assert client.ask(sandbox.connect()) == state


@pytest.mark.large
def test_calls_that_wait_for_a_full_store_fail_and_change_nothing(small_store, make_client):
    waits = {"AENV_PAUSE__WAIT_FOR": "store", "AENV_SNAPSHOTS__WAIT_FOR": "store"}
    client = make_client(waits | {"AENV_PLUGINS__FILESYSTEM__PATH": f"{small_store}/store"})
    sandbox = client.create()
    good = client.hold_state(sandbox)
    sandbox.create_snapshot("last-good", request_timeout=200)
    filler = fill(small_store)
    state = client.ask(sandbox, "change")
    for call in (sandbox.pause, lambda: sandbox.create_snapshot("last-good")):
        with pytest.raises(SandboxException, match=r"^507.*space"):
            call()
        assert sandbox.get_info().state == SandboxState.RUNNING
        assert (output(sandbox, "echo ok"), client.ask(sandbox)) == ("ok", state)
    assert client.ask(client.create("last-good")) == good
    filler.unlink()
    assert sandbox.pause()
    assert client.info(sandbox)["pauseTier"] == "store"

    # 409 would make the SDK report that it was paused already.
    start_traced(sandbox.connect())
    with pytest.raises(SandboxException, match="trace"):
        sandbox.pause()
    assert client.ask(sandbox) == state


@pytest.mark.parametrize("moment", ["pausing", "resuming", "snapshots", "fork", "rollback"])
def test_a_kill_wins_against_whatever_is_under_way(client, moment):
    origin = client.create()
    client.hold_state(origin, megabytes=32)
    snapshot = origin.create_snapshot().snapshot_id
    origin.kill()
    for delay in DELAYS:
        sandbox = client.create(snapshot)
        action, body = moment, {"snapshotID": snapshot} if moment == "rollback" else {}
        if moment == "pausing":
            sandbox.pause()
            action, body = "wait", {"tier": "store"}
        elif moment == "resuming":
            client.pause(sandbox, "local")
            action = "connect"
        with ThreadPoolExecutor() as threads:
            call = threads.submit(client.post, sandbox, action, **body)
            time.sleep(delay)
            assert sandbox.kill()
            expect_gone(client, sandbox)
        assert call.result().status_code in (200, 201, 404), call.result().text
        expect_gone(client, sandbox)


@pytest.mark.parametrize("tier", ["frozen", "local", "store"])
def test_a_paused_sandbox_can_be_killed(client, tier):
    sandbox = client.create()
    client.pause(sandbox, tier)
    assert (sandbox.kill(), sandbox.kill()) == (True, False)
    expect_gone(client, sandbox)


@pytest.mark.parametrize("action", ["pause", "wait", "connect", "snapshots", "rollback"])
def test_a_caller_that_leaves_halfway_leaves_a_true_state(client, action):
    sandbox = client.create()
    state = client.hold_state(sandbox, megabytes=32)
    bodies = {"wait": {"tier": "store"}, "rollback": {"snapshotID": "left"}}
    sandbox.create_snapshot("left")
    for delay in DELAYS[:4]:
        if action in ("wait", "connect"):
            client.pause(sandbox, "frozen" if action == "wait" else "local")
        with client.begin(sandbox, action, **bodies.get(action, {})):
            time.sleep(delay)
        wait_until(lambda: sandbox.is_running() == (client.info(sandbox)["state"] == "running"))
        sandbox.connect()
        # A rollback that is still under way would cut the request off.
        sandbox.set_timeout(300)
        assert client.ask(sandbox) == state
    client.expect_machines(1)


@pytest.mark.parametrize("harm", ["truncated", pytest.param("missing", marks=pytest.mark.large)])
def test_a_damaged_snapshot_is_repaired_from_the_store_or_refused(make_client, harm):
    client = make_client()
    home = client.server.home
    bystander = client.create()
    own_state = client.hold_state(bystander)
    sound = set((home / "volume/files").iterdir())

    def harm_new_files():
        for file in set((home / "volume/files").iterdir()) - sound:
            if harm == "missing":
                file.unlink()
            else:
                os.truncate(file, file.stat().st_size // 2)

    sandbox = client.create()
    state = client.hold_state(sandbox)
    client.pause(sandbox, "store")
    harm_new_files()
    assert client.ask(sandbox.connect()) == state

    client.pause(sandbox, "store")
    snapshot = sandbox.create_snapshot().snapshot_id
    harm_new_files()
    for chunk in home.glob("store/chunks/*/*"):
        chunk.write_bytes(b"damaged")
    for call in (sandbox.connect, lambda: client.create(snapshot)):
        with pytest.raises(SandboxException, match=r"^500.*damaged"):
            call()
    info = client.info(sandbox)
    assert (info["state"], "damaged" in info["pauseProblem"]) == ("paused", True)

    sleeper = bystander.commands.run("read line; echo $line", background=True, stdin=True)
    assert "damaged" in client.post(bystander, "rollback", snapshotID=snapshot).text
    assert client.post(bystander, "rollback", snapshotID="missing").status_code == 404
    sleeper.send_stdin("unharmed\n")
    assert (sleeper.wait().stdout, client.ask(bystander)) == ("unharmed\n", own_state)

    bystander.pause()
    assert "damaged" in client.post(bystander, "rollback", snapshotID=snapshot).text
    assert not bystander.is_running()
    assert client.ask(bystander.connect()) == own_state

    assert sandbox.kill()
    expect_gone(client, sandbox)
    client.expect_machines(1)
    for harmed, call in ((sandbox, "resume"), (bystander, "rollback")):
        record = succeeded(client.http.get(f"/aenv/v1/records/{harmed.sandbox_id}"))
        assert record["fault"] == "platform"
        assert f"its last {call} failed" in record["problems"][0]["message"]


def test_running_frozen_and_saved_sandboxes_outlive_a_killed_server(make_client):
    client = make_client({"AENV_PAUSE__COUNTED_SECONDS": "3600"})
    sandboxes = running, frozen, saved = [client.create() for _ in range(3)]
    states = [client.hold_state(sandbox) for sandbox in sandboxes]
    snapshot = running.create_snapshot()
    client.pause(saved, "local")
    frozen.pause()
    client.server.kill()
    client.server.start()

    assert [sandbox.is_running() for sandbox in sandboxes] == [True, False, False]
    client.expect_machines(2)
    assert [client.ask(sandbox.connect()) for sandbox in sandboxes] == states
    assert client.ask(client.create(snapshot.snapshot_id, timeout=3)) == states[0]
    frozen.set_timeout(1000)
    client.cycle(frozen)
    running.set_timeout(1)
    saved.set_timeout(1)
    wait_until(lambda: client.listed() == {frozen.sandbox_id})
    client.expect_machines(1)


def test_a_server_killed_halfway_through_a_change_loses_no_sandbox(make_client):
    client = make_client({"AENV_PAUSE__COUNTED_SECONDS": "3600"})
    sandbox = client.create(timeout=1000)
    state = client.hold_state(sandbox, megabytes=200)
    private = client.server.home / "volume/private"
    for action, delay in [
        ("snapshots", 0.02),
        ("snapshots", 0.1),
        ("wait", 0.05),
        ("connect", 0.05),
    ]:
        if action != "snapshots":
            client.pause(sandbox, "frozen" if action == "wait" else "local")
        before = set(private.iterdir())
        with client.begin(sandbox, action, **({"tier": "local"} if action == "wait" else {})):
            wait_until(lambda before=before: set(private.iterdir()) != before)
            time.sleep(delay)
            client.server.kill()
        client.server.start()
        assert client.ask(sandbox.connect(timeout=1000)) == state
        assert output(sandbox, "echo ok") == "ok"
        client.expect_machines(1)
    for snapshot in succeeded(client.http.get("/snapshots")):
        assert client.ask(client.create(snapshot["snapshotID"])) == state
