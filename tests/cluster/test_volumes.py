"""Volumes pass between nodes through the store."""

import os

import pytest
from e2b import NotFoundException, SandboxException, VolumeException

from tests.support import volumes
from tests.support.client import Client, output
from tests.support.volumes import describe, mount, new_volume


@pytest.fixture(scope="module")
def cluster(open_cluster):
    with open_cluster(2, 1) as cluster, volumes.pointed_at(cluster.gateways[0]):
        yield cluster


def test_a_volume_follows_its_writers_from_node_to_node(cluster):
    client, large = Client(cluster.gateways[0]), os.urandom(3 << 20)
    volume = new_volume(client)
    volume.make_dir("/made")
    volume.write_file("/made/large", large)
    with pytest.raises(NotFoundException):
        volume.read_file("/missing")
    for node in [*cluster.nodes.values()] * 2:
        with cluster.only_on(node), mount(client, volume) as writer:
            output(writer, f"echo {node.name} >> /data/log")
            with pytest.raises(VolumeException, match="mounted writable"):
                volume.write_file("/rival", large)
    assert volume.read_file("/log").split() == [*cluster.nodes] * 2
    assert volume.read_file("/made/large", format="bytes") == large
    assert volume.update_metadata("/log", mode=0o600).mode == 0o600
    volume.remove("/made")
    assert [each.name for each in volume.list("/")] == ["log"]


@pytest.mark.large
@pytest.mark.parametrize(
    "check", [volumes.check_one_writer_after_another, volumes.check_readers_keep_their_version]
)
def test_through_a_gateway(cluster, check):
    check(Client(cluster.gateways[0]))


@pytest.mark.large
def test_a_drained_writer_keeps_its_volume_and_a_lost_node_is_reported(cluster):
    client, (first, second) = Client(cluster.gateways[0]), cluster.nodes.values()
    volume = new_volume(client)
    with cluster.only_on(first):
        writer = mount(client, volume, timeout=900)
    volumes.start_appender(writer)
    volumes.append(writer, "before")
    cluster.order("drain", first)
    cluster.wait_until(lambda: cluster.states()[first.name] == "drained")
    volumes.append(writer.connect(), "after")
    assert cluster.node_of(writer) is second
    assert volume.read_file("/log").split() == ["before", "after"]
    cluster.order("uncordon", first)
    cluster.order("cordon", second)
    cluster.refresh()
    assert volume.read_file("/log").split() == ["before", "after"]  # so the store has it

    volumes.append(writer, "unsaved")
    second.lose_power()
    cluster.wait_until(lambda: describe(client, volume)["lostWrites"])
    with pytest.raises(SandboxException, match="has lost writes"):
        mount(client, volume)
    assert client.http.post(f"/aenv/v1/volumes/{volume.name}/accept-loss").is_success
    with mount(client, volume) as later:
        assert output(later, "cat /data/log").split() == ["before", "after"]
