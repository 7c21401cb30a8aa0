"""Who may join a cluster, how a single server's user moves to one, and how a node leaves."""

import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from e2b import Sandbox, Template

from tests.support.client import Client
from tests.support.groups import expect_pair, start_pair

pytestmark = pytest.mark.large

ALONE = "AENV_CLUSTER__CATALOG_URL", "AENV_CLUSTER__SECRET"
# The nodes share this host, whatever its size and load.
PACKED = {
    "AENV_BACKENDS__SCHEDULER": "binpack",
    **{f"AENV_PLUGINS__BINPACK__{what}_OVERCOMMIT": "64" for what in ("CPU", "MEMORY", "DISK")},
    "AENV_PLUGINS__BINPACK__MAX_STRAIN": "2",
}
SOON_LOST = {"AENV_CLUSTER__LOST_SECONDS": "4", "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600"}


def _refusal(node):
    with pytest.raises(RuntimeError) as failure:
        node.start()
    return str(failure.value).strip().splitlines()[-1]


def test_a_single_server_moves_over_by_a_rebuild(make_cluster):
    cluster = make_cluster(0, 0, env=PACKED)
    node = cluster.make_node("first")
    joining = {name: node.settings.pop(name) for name in ALONE}
    node.start()
    client = Client(node)
    client.build(Template().from_template("base").run_cmd("echo built > /tmp/word"), "built")
    sandbox = client.create("built")
    state = client.hold_state(sandbox)
    group, _ = start_pair(client)
    for each in sandbox, group:
        client.pause(each, "store")
    cluster.wait_until(lambda: len(cluster.site.s3.keys(cluster.bucket, "manifests/")) == 4)
    node.stop()

    node.settings |= joining
    assert "aenv catalog rebuild" in _refusal(node)
    rebuilt = node.aenv("catalog", "rebuild")
    assert "templates: 2, snapshots: 0, paused sandboxes: 2" in rebuilt.stdout, rebuilt.stderr
    assert "in use" in node.aenv("catalog", "rebuild").stderr
    client = Client(cluster.make_gateway())
    cluster.make_node("second")
    cluster.start()
    assert client.ask(Sandbox.connect(sandbox.sandbox_id, **client.sdk)) == state
    packed = [client.create("built", timeout=300) for _ in range(2)]
    assert {each.files.read("/tmp/word") for each in packed} == {"built\n"}
    assert {cluster.node_of(each) for each in packed} == {cluster.node_of(sandbox)}
    expect_pair(client, group.sandbox_id, 0, ["first"])


@pytest.fixture(scope="module")
def cluster(open_cluster):
    """The last test removes its node."""
    with open_cluster(1, 1, SOON_LOST) as cluster:
        yield cluster


def test_a_node_that_is_slow_to_save_as_it_stops_is_not_lost(cluster):
    client, node = Client(cluster.gateways[0]), cluster.nodes["node-0"]
    node.stop()
    node.settings["AENV_SANDBOXES__ON_STOP"] = "save"
    cluster.start()
    del node.settings["AENV_SANDBOXES__ON_STOP"]
    sandbox = client.create()
    state = client.hold_state(sandbox)
    with ThreadPoolExecutor(1) as thread, psycopg.connect(cluster.catalog_url) as db:
        db.execute("LOCK TABLE snapshot_files IN SHARE MODE")  # no save can be recorded
        stopping = thread.submit(node.stop)
        time.sleep(8)
        standing = cluster.states()[node.name]
    cluster.start()
    assert (stopping.result(), standing, client.ask(sandbox)) == (0, "silent", state)
    sandbox.kill()


def test_a_call_ends_if_its_node_reports_but_is_out_of_the_gateways_reach(cluster):
    client, node = Client(cluster.gateways[0]), cluster.nodes["node-0"]
    sandbox = client.create()
    node.network.run(
        "nft 'add table ip cut; add chain ip cut in { type filter hook input priority 0; }; "
        "add rule ip cut in tcp dport 8001 drop'"
    )
    try:
        reply = client.http.get(f"/sandboxes/{sandbox.sandbox_id}", timeout=30)
    finally:
        node.network.run("nft delete table ip cut")
    assert (reply.status_code, sandbox.kill()) == (503, True)
    cluster.wait_until(lambda: cluster.states() == {node.name: "ready"})


def test_a_node_needs_a_free_name_and_the_store_and_can_be_removed_once_lost(cluster):
    client, node = Client(cluster.gateways[0]), cluster.nodes["node-0"]
    second = cluster.make_node("second", {"AENV_CLUSTER__NODE_NAME": node.name})
    assert "set cluster.node_name" in _refusal(second)
    second.settings["AENV_CLUSTER__NODE_NAME"] = "second"
    second.settings["AENV_BACKENDS__SNAPSHOT_STORE"] = "filesystem"
    assert "is not the cluster's" in _refusal(second)
    del cluster.nodes["second"]
    second.close()

    kept, dropped = client.create(), client.create()
    state, snapshot = client.hold_state(kept), kept.create_snapshot()
    for sandbox in (kept, dropped):
        client.pause(sandbox, "local")
    assert client.http.delete(f"/aenv/v1/nodes/{node.name}").status_code == 409
    node.lose_power()
    cluster.wait_until(lambda: cluster.states() == {node.name: "lost"})
    assert "before it was copied to the store" in client.info(kept)["pauseProblem"]
    assert client.post(kept, "connect").status_code == 503
    assert client.http.get(f"/aenv/v1/records/{kept.sandbox_id}").json()["fault"] == "platform"
    unstored = client.http.post("/sandboxes", json={"templateID": snapshot.snapshot_id})
    assert (unstored.status_code, "lost with its node" in unstored.text) == (404, True)
    metrics = client.http.get("/sandboxes/metrics", params={"sandbox_ids": kept.sandbox_id})
    assert metrics.json() == {"sandboxes": {}}
    assert dropped.kill()

    cluster.start()
    assert client.listed() == {kept.sandbox_id}
    assert client.ask(kept.connect()) == state
    client.pause(kept, "local")
    node.lose_power()
    cluster.wait_until(lambda: client.http.delete(f"/aenv/v1/nodes/{node.name}").is_success)
    assert cluster.states() == {}
    assert "lost with its node" in client.http.get(f"/sandboxes/{kept.sandbox_id}").text
