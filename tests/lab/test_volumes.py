"""Volumes in microVMs."""

import pytest
from e2b import SandboxException

from tests.support import volumes
from tests.support.client import NO_POOL, Client, home_cgroup, output
from tests.support.envd import wait_until
from tests.support.server import Server

_SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "firecracker",
    "AENV_SANDBOXES__CPUS": "1",
    "AENV_SANDBOXES__MEMORY_MB": "128",
    "AENV_PAUSE__FROZEN_SECONDS": "3600",
    "AENV_PAUSE__COUNTED_SECONDS": "3600",
    # Hashing and packing an image takes the lab minutes.
    "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600",
}

pytestmark = [pytest.mark.large, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def client():
    with Server(_SETTINGS) as server, volumes.pointed_at(server):
        yield Client(server)
        print(server.log())
        assert "Traceback" not in server.log()


def test_writes_pass_from_one_writer_to_the_next(client):
    volumes.check_one_writer_after_another(client)


def test_readers_keep_the_version_that_they_mounted(client):
    volumes.check_readers_keep_their_version(client)


def test_a_toolkit_beside_a_writable_volume_and_a_lost_vm(client, tmp_path):
    kit = volumes.new_volume(client, image=volumes.import_toolkit(client.server, tmp_path))
    data = volumes.new_volume(client)
    writer = client.create(volume_mounts={"/opt": kit, "/data": data}, timeout=3000)
    assert output(writer, "/opt/kit/hello | tee /data/said") == "hello"
    home = home_cgroup(client.server)
    for name in home.children():
        if name.startswith("firecracker-"):
            home.child(name).kill()
    wait_until(lambda: volumes.describe(client, data)["lostWrites"], 300)
    with pytest.raises(SandboxException, match="has lost writes"):
        volumes.mount(client, data)
