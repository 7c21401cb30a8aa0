"""The official SDK against a server whose `auto` has chosen Firecracker."""

import json
import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException, Template

from aenv_client import Verifier
from tests.support import grading, groups, leaks
from tests.support.client import (
    NO_POOL,
    Client,
    fork,
    output,
    start_web,
    succeeded,
    websocket,
)
from tests.support.envd import wait_until
from tests.support.server import Server

TASK = Path(__file__).parents[2] / "examples/tasks/sum-orders"
# A new id at each boot, and the same in every restore, once it has been read.
BOOT = "cat /proc/sys/kernel/random/boot_id"


@pytest.fixture(scope="module")
def server():
    settings = {
        "AENV_SANDBOXES__CPUS": "1",
        "AENV_SANDBOXES__MEMORY_MB": "256",
        "AENV_SANDBOXES__AGENT_TIMEOUT_SECONDS": "25",
        "AENV_PAUSE__FROZEN_SECONDS": "3600",
        "AENV_PAUSE__COUNTED_SECONDS": "3600",
        # Hashing and packing an image takes the lab minutes.
        "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600",
    }
    with Server(NO_POOL | settings) as server:
        chosen = json.loads((server.home / "vmm.json").read_text())["vmm"]
        assert chosen == "firecracker", f"the probe failed:\n{server.log()}"
        yield server
    assert leaks.remains(server.home) == []


@contextmanager
def niceness(value):
    earlier = os.getpriority(os.PRIO_PROCESS, 0)
    os.setpriority(os.PRIO_PROCESS, 0, value)
    try:
        yield
    finally:
        os.setpriority(os.PRIO_PROCESS, 0, earlier)


def start_with_pool(server):
    server.settings["AENV_POOL__MAX_TOTAL"] = "1"
    with niceness(0):
        server.start()


@pytest.fixture
def client(server):
    client, earlier = Client(server), len(server.log())
    with niceness(19):  # or clients that poll would take most of the lab's one slow core
        yield client
    print(log := server.log()[earlier:])
    client.kill_all()
    pooled = int(server.settings["AENV_POOL__MAX_TOTAL"])
    records = server.home / "firecracker/machines"
    wait_until(lambda: len({file.stem for file in records.iterdir()}) <= pooled, 120)
    assert "Traceback" not in log


@pytest.fixture(scope="module")
def built(server):
    """The example task's environment, with a start command."""
    recipe = Template(TASK / "environment").from_template("base").copy("orders.csv", "/app/")
    recipe = recipe.set_start_cmd(f"{BOOT} > /tmp/boot", "test -s /tmp/boot")
    Client(server).build(recipe, "built")
    return "built"


def test_a_built_template_is_restored_at_any_size(server, built, client):
    def start(**size):
        reply = succeeded(client.http.post("/v2/sandboxes", json={"templateID": built, **size}))
        assert reply["startedBy"] == "restore"
        sandbox = Sandbox.connect(reply["sandboxID"], **client.sdk)
        return output(sandbox, "ls /app; cat /tmp/boot; free -m | awk '/Mem/ {print $2}'").split()

    usual, larger, again = start(), start(memoryMB=384), start(memoryMB=384)
    assert usual[0] == larger[0] == "orders.csv"
    assert usual[1] != larger[1] == again[1]
    assert int(usual[2]) < 256 < int(larger[2])


def test_an_example_task_earns_its_reward(built, client):
    sandbox = client.create(built, timeout=3000)
    for file in *TASK.glob("solution/*.*"), *TASK.glob("tests/*.*"):
        sandbox.files.write(f"/{file.relative_to(TASK)}", file.read_text(), user="root")
    verify = "bash /tests/test.sh >&2; cat /logs/verifier/reward.txt"
    options = {"user": "root", "cwd": "/app", "timeout": 0}
    assert output(sandbox, f"mkdir -p /logs/verifier; {verify}", **options) == "0"
    assert output(sandbox, f"bash /solution/solve.sh; {verify}", **options) == "1"


def test_memory_is_equal_after_pauses_forks_and_a_rollback(client):
    sandbox = client.create(timeout=3000)
    state = client.hold_state(sandbox)
    for tier in ("frozen", "local"):
        client.pause(sandbox, tier)
        sandbox.connect(timeout=3000)
        assert client.ask(sandbox) == state
    snapshot = sandbox.create_snapshot()
    changed = client.ask(sandbox, "change")
    children = fork(sandbox, 2)
    assert [client.ask(child) for child in children] == [changed, changed]
    assert client.ask(children[0], "change") != client.ask(children[1]) == changed
    assert len({client.ask(each, "clocks")["random"] for each in (sandbox, *children)}) == 3
    client.rollback(sandbox, snapshot)
    assert client.ask(sandbox) == state != changed
    before = time.time()
    assert before - 1 < client.ask(sandbox, "clocks")["wall"] < time.time() + 1


@pytest.mark.large
def test_a_group_shares_a_volume_and_keeps_its_connections_in_a_fork(client):
    main, db = groups.start_pair(client)
    groups.expect_files_shared(db, main)  # the holder is `main`, so `db` writes through FUSE
    (child,) = fork(main)
    for group in main, child:
        groups.expect_pair(client, group.sandbox_id, 0, ["first"])


def test_a_pause_without_memory_keeps_what_was_written(client):
    sandbox = client.create(timeout=3000)
    sandbox.commands.run("echo kept > ~/word; touch /dev/shm/gone")
    client.pause(sandbox, "local", keep_memory=False)
    sandbox.connect(request_timeout=600)
    assert output(sandbox, "cat ~/word; ls /dev/shm") == "kept"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo c > /proc/sysrq-trigger", "Kernel panic"),
        pytest.param(
            "echo 1 > /sys/fs/cgroup/cgroup.freeze",
            "its agent has not answered",
            marks=pytest.mark.large,
        ),
    ],
)
def test_a_dead_guest_ends_with_its_cause_and_console(client, script, cause):
    sandbox = client.create(timeout=3000)
    with pytest.raises(SandboxException, match=f"{cause}.*its console ends: "):
        sandbox.commands.run(f"echo '<2>bye' > /dev/kmsg; {script}", user="root", timeout=0)
    assert client.listed() == set()
    with grading.aenv_of(client) as aenv:
        verdict = aenv.record(sandbox).verdict
    assert (verdict.is_forfeited, verdict.causes) == (True, ["guest_crashed"])


def test_a_verifier_is_sealed_and_tampering_is_found(client):
    sandbox = grading.begin_grading(client)
    grading.expect_sealed(sandbox)
    sandbox.kill()
    sandbox = grading.expect_changes(client)
    with grading.aenv_of(client) as aenv:
        record = aenv.set_phase(sandbox, "verifier", Verifier("find /app"))
    assert [each.path for each in record.problems if each.path] == ["/usr/bin/find"]


def test_a_stream_and_a_websocket_survive_a_snapshot_and_the_vm_a_restart(server, client):
    sandbox = client.create(timeout=3000)
    start_web(sandbox)
    counting = "i=0; until [ -e /tmp/stop ]; do echo $((i++)); sleep 0.2; done"
    stream = sandbox.commands.run(counting, background=True, timeout=0)
    with websocket(server, sandbox) as socket:
        assert socket.recv() == "hello"
        sandbox.create_snapshot()
        socket.send("after the snapshot")
        assert socket.recv() == "after the snapshot"
        sandbox.files.write("/tmp/stop", "")
        numbers = list(map(int, stream.wait().stdout.split()))
        assert numbers == list(range(len(numbers) or 1))
        frozen = client.create(timeout=3000)
        frozen.files.write("/dev/shm/word", "kept")
        frozen.pause()
        server.kill()
        socket.send("with no server")
        assert socket.recv() == "with no server"
        start_with_pool(server)
    assert output(Sandbox.connect(sandbox.sandbox_id, **client.sdk), "pgrep -cf ^python3") == "1"
    assert Sandbox.connect(frozen.sandbox_id, **client.sdk).files.read("/dev/shm/word") == "kept"


def test_the_pool_holds_restored_vms(server, client):
    if server.settings["AENV_POOL__MAX_TOTAL"] == "0":  # or the test above has seen to it
        server.stop()
        start_with_pool(server)
    for _ in range(10):
        sandbox = client.create()
        assert output(sandbox, "ls /tmp; touch /tmp/used; sleep 2") == ""
        if client.info(sandbox)["startedBy"] == "pool":
            return
    pytest.fail("no sandbox came from the pool")
