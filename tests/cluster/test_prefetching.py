"""In a cluster an image is pulled once, and sandboxes go where their batch was fetched."""

import json
from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox

from aenv_client import Client as AenvClient
from tests.support import oci
from tests.support.client import Client
from tests.support.cluster import HUB
from tests.support.registry import Registry


def test_an_image_is_pulled_once_and_runs_where_it_was_fetched(site, make_cluster):
    busybox = oci.busybox_layer()
    with Registry(address=HUB) as registry:
        new, ahead = (
            registry.push(f"set/{word}:1", oci.Image([busybox, oci.layer(oci.file("which", word))]))
            for word in ("new", "ahead")
        )
        settings = {
            "AENV_IMAGES__PLAIN_HTTP": json.dumps(registry.plain_http),
            "AENV_TEMPLATES__BASE_IMAGE": registry.push("base:1", oci.Image([busybox])),
        }
        cluster = make_cluster(2, 2, env=settings)
        clients = [Client(gateway) for gateway in cluster.gateways]

        def create(number, name):
            return Sandbox.create(metadata={"aenv.image": name}, **clients[number % 2].sdk)

        def nodes_of(name, count=4):
            return {cluster.node_of(create(number, name)).name for number in range(count)}

        with ThreadPoolExecutor(4) as threads:
            sandboxes = list(threads.map(create, range(4), [new] * 4))
        assert {sandbox.files.read("/which") for sandbox in sandboxes} == {"new"}
        template = cluster.call("GET", f"/v2/templates/{sandboxes[0].get_info().template_id}")
        assert template.json()["buildCount"] == 1

        with AenvClient(cluster.gateways[0].url, cluster.api_key) as aenv:
            (fetched,) = aenv.prefetch([ahead], wait=True)
            assert (fetched.status, len(fetched.nodes)) == ("ready", 1)
            assert nodes_of(ahead) == {*fetched.nodes}

            # The other node fetches from the store.
            (other,) = (node for node in cluster.nodes.values() if node.name not in fetched.nodes)
            before = {*(other.home / "volume/files").iterdir()}
            (fetched,) = aenv.prefetch([ahead], copies=2, wait=True)
            assert (fetched.status, fetched.nodes) == ("ready", sorted(cluster.nodes))
            assert {*(other.home / "volume/files").iterdir()} - before

            taken = aenv.snapshot(sandboxes[0], labels={"step": "1"}, memory=False)
            assert taken.labels == {"aenv.image": new, "step": "1"}
            assert aenv.snapshots(labels={"step": "1"}) == [taken]
            assert (aenv.delete_snapshots({"step": "1"}), aenv.snapshots()) == (1, [])
        clients[0].kill_all()
