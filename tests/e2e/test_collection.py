"""What is deleted through the API frees its space, and harms nothing that stays."""

import pytest
from e2b import Template

from tests.support.client import fork
from tests.support.envd import wait_until

MIB = 1 << 20


def stored(client, kind="*"):
    return {path for path in client.server.home.glob(f"store/{kind}/**/*") if path.is_file()}


def local(client):
    return set((client.server.home / "volume/files").iterdir())


def size(paths):
    return sum(path.stat().st_size for path in paths)


def expect_manifests(client, count):
    wait_until(lambda: len(stored(client, "manifests")) == count, seconds=200)


def delete(client, snapshot):
    assert client.http.delete(f"/templates/{snapshot.snapshot_id}").is_success


@pytest.fixture
def client(make_client):
    client = make_client({"AENV_SNAPSHOTS__COLLECT_SECONDS": "0.1"})
    expect_manifests(client, 1)
    yield client
    assert "Traceback" not in client.server.log()


@pytest.mark.large
def test_snapshots_and_forks_share_pages_outlive_their_parents_and_all_go(client):
    blobs, files = stored(client), local(client)
    parent = client.create()
    secret = client.hold_state(parent, megabytes=30)["secret"]
    parent.commands.run("head -c 10M /dev/urandom > data")
    checksum = parent.commands.run("md5sum data").stdout
    first = parent.create_snapshot()
    expect_manifests(client, 2)
    of_first, whole = local(client) - files, size(stored(client) - blobs)
    assert whole > 40 * MIB

    second = parent.create_snapshot()
    expect_manifests(client, 3)
    children = fork(parent, 3)
    for child in children:
        client.pause(child, "store")
    parent.kill()
    delete(client, first)
    expect_manifests(client, 5)
    wait_until(lambda: len(of_first & local(client)) == 1)  # the later saves still use its pages

    client.server.kill()
    assert size(stored(client) - blobs) < 1.6 * whole
    for path in local(client) - files:
        path.unlink()
    client.server.start()
    for sandbox in (client.create(second.snapshot_id), children[0].connect()):
        assert client.ask(sandbox)["secret"] == secret
        assert sandbox.commands.run("md5sum data").stdout == checksum

    delete(client, second)
    client.kill_all()
    wait_until(lambda: (stored(client), local(client)) == (blobs, files))


def test_a_lost_catalog_leaves_the_store_alone(client):
    client.build(Template().from_template("base").run_cmd("echo kept > ~/note"), "kept")
    expect_manifests(client, 2)
    server, blobs = client.server, stored(client)
    catalog, aside = list(server.home.glob("catalog.db*")), server.home / "aside"
    server.kill()
    aside.mkdir()
    for path in catalog:
        path.rename(aside / path.name)

    server.start()
    expect_manifests(client, 3)
    assert blobs <= stored(client)
    assert server.log().count("the snapshot store belongs to catalog") == 1

    server.kill()
    for path in server.home.glob("catalog.db*"):
        path.unlink()
    for path in catalog:
        (aside / path.name).rename(path)
    server.start()
    assert client.create("kept").files.read("note") == "kept\n"
