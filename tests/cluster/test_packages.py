"""Nodes share downloads, recordings and secrets. The upstream is a folder that the hub serves."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from e2b import SandboxException, Secret

from tests.support import cli
from tests.support.client import Client, output
from tests.support.cluster import HUB, QUICK
from tests.support.envd import wait_until

pytestmark = pytest.mark.large

FILE = "pool/main/a_1_all.deb"
FETCH = f"curl -fsS http://deb.debian.org/{FILE} https://deb.debian.org/index"


@pytest.fixture(scope="module")
def upstream(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    (folder / FILE).parent.mkdir(parents=True)
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer((HUB, 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://{HUB}:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def cluster(open_cluster, upstream, tmp_path_factory):
    config = tmp_path_factory.mktemp("settings") / "config.toml"
    config.write_text(f'[packages.upstreams]\n"deb.debian.org" = "{upstream[1]}"\n')
    with open_cluster(2, 1, QUICK | {"AENV_CONFIG_PATH": str(config)}) as cluster:
        yield cluster


def run_on(cluster, number, script, mode="cache", **options):
    with cluster.only_on(cluster.nodes[f"node-{number}"]):
        sandbox = Client(cluster.gateways[0]).create(metadata={"aenv.packages": mode}, **options)
    with sandbox:
        return output(sandbox, script)


def test_what_one_node_has_fetched_or_recorded_serves_another(cluster, upstream, tmp_path):
    folder, env = upstream[0], cluster.gateways[0].env
    (folder / FILE).write_text("file ")
    (folder / "index").write_text("index")
    assert run_on(cluster, 0, FETCH, "record:made") == "file index"
    (folder / FILE).unlink()
    (folder / "index").unlink()
    wait_until(lambda: run_on(cluster, 1, f"curl -s http://deb.debian.org/{FILE}") == "file", 60)

    cli.aenv("recording", "export", "made", tmp_path / "copy.tar", env=env)
    cli.aenv("recording", "import", tmp_path / "copy.tar", env=env)
    for name in ("made", "copy"):
        replayed = run_on(cluster, 1, FETCH, f"replay:{name}", allow_internet_access=False)
        assert replayed == "file index"


def test_every_node_learns_of_a_secret_and_of_its_end(cluster):
    secret = Secret.create("model", "value", **cluster.gateways[0].sdk)
    network = {"rules": {"api.test": [{"transform": {"headers": {"X-Key": Secret.fill(secret)}}}]}}
    assert [run_on(cluster, number, "echo ok", network=network) for number in (0, 1)] == ["ok"] * 2
    Secret.destroy("model", **cluster.gateways[0].sdk)
    for number in (0, 1):
        with pytest.raises(SandboxException, match="secret that does not exist"):
            run_on(cluster, number, "true", network=network)
