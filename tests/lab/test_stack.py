"""One episode through every part at once."""

import asyncio
import subprocess
from contextlib import ExitStack, aclosing
from pathlib import Path

import pytest

from tests.support.client import NO_POOL
from tests.support.cluster import Cluster, open_site
from tests.support.episodes import Trainer
from tests.support.s3 import isolate_from_aws
from tests.support.tiny import environment_image, give_base

SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "firecracker",
    "AENV_BACKENDS__SCHEDULER": "binpack",
    "AENV_BACKENDS__BLOCK_STORAGE": "overlaybd",
    "AENV_PLUGINS__OVERLAYBD__DEVICES": "ublk",
    "AENV_PLUGINS__OVERLAYBD__READ_TIMEOUT_SECONDS": "120",
    "AENV_CLUSTER__LOST_SECONDS": "600",
    "AENV_SANDBOXES__CPUS": "1",
    "AENV_SANDBOXES__MEMORY_MB": "128",
    "AENV_SANDBOXES__DISK_MB": "64",
    "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "0",
}
HOG = """{ python3 -I -S -c "[b'x' * (1 << 20) for _ in range(999)]"; } 2> /dev/null; echo $?"""


@pytest.fixture
def cluster(monkeypatch):
    subprocess.run(["modprobe", "-a", "ublk_drv", "fuse"], check=True)
    isolate_from_aws(monkeypatch)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("tests.support.cluster._WAIT_SECONDS", 900)
    with open_site() as site, ExitStack() as stack:
        stack.push(cluster := Cluster(site, env=SETTINGS))
        stack.callback(lambda: print(*(server.log() for server in cluster.servers)))
        give_base(cluster.make_node("node"), environment_image())
        cluster.make_gateway()
        cluster.start()
        yield cluster


def sectors_read_over_ublk():
    return sum(int(path.read_text().split()[2]) for path in Path("/sys/block").glob("ublkb*/stat"))


@pytest.mark.large
def test_an_episode_runs_through_gateway_binpack_firecracker_ublk_and_s3(cluster):
    (gateway,), node = cluster.gateways, cluster.nodes["node"]
    cluster.wait_until(lambda: cluster.site.s3.keys(cluster.bucket, "manifests/"))
    for file in (node.home / "volume/files").iterdir():
        file.unlink()  # so that every block and page comes from the bucket
    earlier = sectors_read_over_ublk()

    async def play():
        async with aclosing(Trainer(gateway.url, cluster.api_key, patience=20)) as trainer:
            steps = [("grep -c vda /proc/partitions", "1"), (HOG, "137")]
            return await trainer.episode("base", "stack", solves=True, steps=steps)

    reward, record = asyncio.run(play())
    assert (reward, record["ending"], record["node"]) == (1, "killed", "node")
    problems = [problem["kind"] for problem in record["problems"]]
    assert (record["fault"], problems, record["oomKills"]) == ("sandbox", ["out_of_memory"], 1)
    assert sectors_read_over_ublk() > earlier
