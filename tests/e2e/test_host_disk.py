"""The host's disk, as sandboxes fill and empty it. Each home has a small file system of its own."""

import os
import shutil

import pytest

from tests.support.client import NO_POOL, Client, fork, output, succeeded
from tests.support.disks import small_filesystem
from tests.support.envd import wait_until
from tests.support.server import Server

RESERVE_MB = 1024


@pytest.fixture(scope="module", params=["ext4", pytest.param("xfs", marks=pytest.mark.large)])
def small_server(request):
    """On ext4 the disks are in a sparse XFS file, and on XFS they are not."""
    with small_filesystem(4096, f"mkfs.{request.param}") as disk:
        settings = {"AENV_HOME_PATH": f"{disk}/home", "AENV_BACKENDS__VMM": "container"}
        with Server(NO_POOL | settings) as server:
            wait_until(lambda: list(server.home.glob("store/manifests/*")), seconds=200)
            assert (server.home / "volume.xfs").exists() == (request.param == "ext4")
            yield server
            assert "Traceback" not in server.log()


@pytest.fixture
def client(small_server):
    client = Client(small_server)
    yield client
    (small_server.home.parent / "filler").unlink(missing_ok=True)
    client.kill_all()
    client.expect_machines(0)


def free_mb(client):
    return shutil.disk_usage(client.server.home).free >> 20


def leave_free(client, size_mb):
    with (client.server.home.parent / "filler").open("ab") as file:
        if (surplus_mb := free_mb(client) - size_mb) > 0:
            os.posix_fallocate(file.fileno(), file.tell(), surplus_mb << 20)


def write(sandbox, name, size_mb):
    command = f"yes {name} | dd of={name} bs=1M count={size_mb} iflag=fullblock oflag=direct"
    sandbox.commands.run(command, timeout=300)


def test_the_space_of_deleted_files_comes_back_while_the_sandbox_runs(client):
    sandbox = client.create(timeout=900)
    write(sandbox, "kept", 8)
    digest, before = output(sandbox, "md5sum kept"), free_mb(client)
    for name in ("a", "b"):
        write(sandbox, name, 75)
    assert free_mb(client) < before - 120
    sandbox.commands.run("rm a b")
    wait_until(lambda: free_mb(client) > before - 32, seconds=120)
    assert output(sandbox, "dd if=kept iflag=direct bs=1M | md5sum").split()[0] in digest


def test_the_room_of_a_killed_sandbox_does_not_wait_for_the_logs_next_commit(client):
    large = client.create(timeout=900)
    write(large, "data", 150)
    leave_free(client, RESERVE_MB - 50)
    assert client.http.post("/sandboxes", json={"templateID": "base"}).status_code == 429
    large.kill()
    client.expect_machines(0)
    # Left alone, XFS commits every 30 seconds.
    wait_until(lambda: free_mb(client) > RESERVE_MB + 50, seconds=15)
    assert output(client.create(), "echo room") == "room"


def test_the_sandbox_that_holds_the_most_goes_first_and_its_room_is_free(client):
    shared, large, small = (client.create(timeout=900) for _ in range(3))
    # The largest disk of all, but its end would free nothing.
    write(shared, "data", 220)
    (child,) = fork(shared)
    write(large, "data", 200)
    leave_free(client, RESERVE_MB // 2 - 10)

    def write_a_little():
        append = "dd of=data bs=256K count=1 iflag=fullblock oflag=direct,append conv=notrunc"
        small.commands.run(f"yes abc | {append}; sleep 0.1")
        return not large.is_running()

    wait_until(write_a_little, seconds=120)
    wait_until(lambda: free_mb(client) > RESERVE_MB // 2 + 50)
    assert client.listed() == {each.sandbox_id for each in (shared, child, small)}
    assert output(small, "uniq data") == "abc"
    record = succeeded(client.http.get(f"/aenv/v1/records/{large.sandbox_id}"))
    assert [problem["kind"] for problem in record["problems"]] == ["host_disk_full"]
