"""Restarts, failures and full disks: true states, and nothing left behind."""

import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from e2b import (
    BuildException,
    RateLimitException,
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    Template,
)

from tests.support import leaks
from tests.support.envd import wait_until
from tests.support.groups import expect_pair, start_pair

NO_POOL = {"AENV_POOL__MAX_TOTAL": "0"}


def create(server, template="base", **options):
    return Sandbox.create(template, **server.sdk, **options)


def listed(server):
    reply = httpx.get(f"{server.url}/v2/sandboxes", headers={"x-api-key": server.api_key})
    return {sandbox["sandboxID"] for sandbox in reply.json()}


def expect_live(server, count):
    with suppress(AssertionError):
        wait_until(lambda: set(leaks.per_sandbox(server.home).values()) == {count})
    counts = leaks.per_sandbox(server.home)
    assert counts == dict.fromkeys(counts, count)


def test_sandboxes_outlive_a_killed_server(make_server):
    server = make_server()
    kept = create(server, envs={"KEPT": "yes"}, metadata={"label": "kept"})
    shell = kept.commands.run("read line; echo got $line", background=True, stdin=True)
    kept.files.write("note", "written before")
    renewed, expiring, overdue = (create(server, timeout=300) for _ in range(3))
    renewed.set_timeout(1000)
    end = renewed.get_info().end_at
    overdue.set_timeout(1)
    server.kill()
    time.sleep(1)
    server.start()

    assert kept.commands.run("echo $KEPT; cat note").stdout == "yes\nwritten before"
    assert kept.get_info().metadata == {"label": "kept"}
    attached = kept.commands.connect(shell.pid)
    kept.commands.send_stdin(shell.pid, "this\n")
    assert attached.wait().stdout == "got this\n"
    assert renewed.get_info().end_at == end
    expiring.set_timeout(1)
    wait_until(lambda: listed(server) == {kept.sandbox_id, renewed.sandbox_id})
    expect_live(server, 2)  # the pool of the first server is gone too
    assert kept.kill()
    expect_live(server, 1)


def test_a_sandbox_whose_init_dies_is_gone_with_or_without_a_server(make_server):
    server = make_server(NO_POOL)
    for while_down in (False, True):
        sandbox = create(server)
        if while_down:
            server.kill()
        (init,) = leaks.init_pids(server.home)
        os.kill(init, signal.SIGKILL)
        if while_down:
            server.start()
        wait_until(lambda: not listed(server))
        assert not sandbox.is_running()
        with pytest.raises(SandboxNotFoundException):
            sandbox.get_info()
        expect_live(server, 0)
    assert "its PID 1 was killed" in server.log()


def test_failed_creates_hold_nothing(make_server):
    cap = 4
    server = make_server(NO_POOL | {"AENV_SANDBOXES__MAX_COUNT": str(cap)})
    # The trial boot of the build has two cores' worth of quota, and these have one.
    quota = "cat /sys/fs/cgroup/cpu.max /sys/fs/cgroup/cpu/cpu.cfs_quota_us 2>/dev/null"
    picky = (
        Template()
        .from_template("base")
        .set_start_cmd(f"{quota} | grep -q ^200000 && touch /tmp/up", "test -e /tmp/up")
    )
    Template.build(picky, "picky", cpu_count=2, **server.sdk)
    api = httpx.Client(base_url=server.url, headers={"x-api-key": server.api_key})
    descriptors = Path(f"/proc/{server.pid}/fd")

    def cycle():
        for _ in range(2 * cap):
            refused = api.post("/v2/sandboxes", json={"templateID": "picky", "cpuCount": 1})
            assert refused.status_code == 400
            assert "the start command failed" in refused.json()["message"]
            create(server).kill()
        expect_live(server, 0)

    def other_descriptors():
        """Spare network slots each hold one, and clients come and go."""
        targets = []
        for descriptor in descriptors.iterdir():
            with suppress(OSError):
                targets.append(os.readlink(descriptor))
        return len([target for target in targets if not target.startswith("net:")])

    cycle()
    mounts, held = leaks.mounts(server.home), other_descriptors()
    cycle()
    assert leaks.mounts(server.home) == mounts
    assert other_descriptors() <= held + 2
    assert len(leaks.links(server.home)) <= 4 * cap
    assert all(create(server).is_running() for _ in range(cap))
    refused = api.post("/v2/sandboxes", json={"templateID": "base"})
    assert refused.status_code == 429


def test_teardown_removes_all_but_the_stored_data(make_server):
    server = make_server()
    Template.build(Template().from_template("base").run_cmd("echo 1 > ~/n"), "kept", **server.sdk)
    create(server, "kept").commands.run("sleep 600", background=True)
    server.stop()
    assert leaks.remains(server.home)
    assert server.aenv("teardown", "--yes").returncode == 0
    assert leaks.remains(server.home) == []
    server.start()
    assert not listed(server)
    assert create(server, "kept").files.read("n") == "1\n"


def test_a_build_cut_off_by_a_crash_fails_and_can_be_repeated(make_server):
    server = make_server(NO_POOL)
    slow = Template().from_template("base").run_cmd("echo begun; sleep 600")
    build = Template.build_in_background(slow, "cut", **server.sdk)

    def status():
        return Template.get_build_status(build, **server.sdk)

    wait_until(lambda: "begun" in [entry.message for entry in status().log_entries])
    server.kill()
    server.start()
    assert "the server stopped" in status().reason.message
    expect_live(server, 0)
    Template.build(Template().from_template("base").run_cmd("true"), "cut", **server.sdk)
    assert create(server, "cut").is_running()


def test_disks_lost_from_the_node_come_back_from_the_store(make_server):
    server = make_server(NO_POOL)
    template = Template().from_template("base").run_cmd("head -c 5M /dev/urandom > ~/data")
    Template.build(template, "stored", **server.sdk)
    with create(server, "stored") as sandbox:
        digest = sandbox.commands.run("md5sum data /usr/bin/python3").stdout
    wait_until(lambda: len(list(server.home.glob("store/manifests/*"))) == 2, seconds=200)

    def lose_the_disks():
        server.stop()
        for file in (server.home / "volume/files").iterdir():
            file.unlink()
        server.start()

    lose_the_disks()
    with create(server, "stored") as sandbox:
        assert sandbox.commands.run("md5sum data /usr/bin/python3").stdout == digest

    orphan = create(server, "stored")
    for chunk in server.home.glob("store/chunks/*/*"):
        chunk.write_bytes(b"damaged")
    lose_the_disks()
    assert not orphan.is_running()
    with pytest.raises(SandboxException, match="damaged"):
        create(server, "stored")
    expect_live(server, 0)


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1500m", "aenv-test", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_host_disk_is_named_and_loses_nothing(small_disk, make_server):
    settings = {"AENV_HOME_PATH": f"{small_disk}/home", "AENV_SANDBOXES__RESERVED_DISK_MB": "50"}
    server = make_server(NO_POOL | settings)
    wait_until(lambda: list(server.home.glob("store/manifests/*")), seconds=200)
    kept, doomed = create(server), create(server)
    kept.files.write("note", "kept")
    # A write that is still cached would be lost at any writeback, and end its sandbox.
    for sandbox in (kept, doomed):
        sandbox.commands.run("sync -f /")
    subprocess.run(["sync", "-f", server.home / "volume"], check=True)
    filler = small_disk / "filler"
    with filler.open("wb", buffering=0) as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(small_disk).free)

    with pytest.raises(RateLimitException, match="disk has no space left"):
        create(server)
    recipe = Template().from_template("base").run_cmd("true")
    with pytest.raises((BuildException, SandboxException), match="no space left"):
        Template.build(recipe, "later", **server.sdk)
    assert doomed.kill()
    assert kept.files.read("note") == "kept"

    filler.unlink()
    Template.build(recipe, "later", **server.sdk)
    later = create(server, "later")
    server.kill()
    server.start()
    assert listed(server) == {kept.sandbox_id, later.sandbox_id}

    # Filled from inside, the disk takes writes that it cannot keep.
    flood = "head -c 2G /dev/zero > /flood; sync; sleep 60"
    with pytest.raises(SandboxException, match="disk has no space left"):
        later.commands.run(flood, user="root")
    expect_live(server, 1)
    wait_until(lambda: shutil.disk_usage(small_disk).free > 100 << 20, seconds=90)
    with pytest.raises(BuildException, match="no space left"):
        Template.build(recipe.run_cmd(flood, user="root"), "flood", **server.sdk)
    expect_live(server, 1)
    assert kept.files.read("note") == "kept"


def test_a_server_that_saves_as_it_stops_resumes_what_ran(make_client):
    client = make_client({"AENV_SANDBOXES__ON_STOP": "save"})
    running, paused = client.create(timeout=1000), client.create()
    states = [client.hold_state(sandbox) for sandbox in (running, paused)]
    paused.pause()
    group, _ = start_pair(client)
    assert client.server.stop() == 0
    assert client.server.aenv("teardown", "--yes").returncode == 0  # as a container's end does
    client.server.start()
    wait_until(lambda: len(client.http.get("/sandboxes").json()) == 2)
    expect_pair(client, group.sandbox_id, 0, ["first"])
    assert client.info(paused)["state"] == "paused"
    assert [client.ask(running), client.ask(paused.connect())] == states
    info = running.get_info()
    assert (info.end_at - info.started_at).total_seconds() > 1000
