"""Images that share layers, on a node whose disk budget is a tenth of their size."""

import hashlib
import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from e2b import Template

from aenv_core.plugins.vmm_choice import recorded_vmm
from tests.support import leaks, oci
from tests.support.client import Client, fork, output
from tests.support.envd import wait_until
from tests.support.oci import busybox_layer, file, layer, whiteout
from tests.support.registry import HttpServer, Registry

MIB = 1 << 20


def contents(name, size_mb):
    return random.Random(name).randbytes(size_mb * MIB)


def bytes_in(folder):
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


def deleted_but_attached(home):
    """A loop device keeps the blocks of its file, with or without a name."""
    return [each for each in leaks.loop_files(home) if each.endswith("(deleted)")]


def small_files_with(data, folder):
    for path in folder.iterdir():
        with suppress(FileNotFoundError):
            if path.stat().st_size < 64 * MIB and data in path.read_bytes():
                yield path


@pytest.fixture(scope="module")
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture
def front(registry):
    with HttpServer(registry.forward) as front:
        yield front


@pytest.mark.parametrize(
    ("storage", "count", "size_mb"),
    [
        ("local", 10, 10),
        pytest.param("overlaybd", 10, 10, marks=pytest.mark.large),
        pytest.param("local", 100, 20, marks=pytest.mark.large),
    ],
)
def test_a_set_of_ten_times_the_budget_runs_through(
    make_client, registry, front, storage, count, size_mb
):
    budget_mb, names = count * size_mb // 10, [f"task-{number}" for number in range(count)]
    base = busybox_layer(file("gone"), file("shared", contents("shared", 4)))
    for name in names:
        own = layer(file("own", contents(name, size_mb)), whiteout("gone"), compression="plain")
        registry.push(name, oci.Image([base, own]))
    client = make_client(
        {
            "AENV_BACKENDS__BLOCK_STORAGE": storage,
            "AENV_IMAGES__PLAIN_HTTP": json.dumps([front.host]),
            "AENV_SNAPSHOTS__MAX_LOCAL_MB": str(budget_mb),
            "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "0",
            "AENV_TEMPLATES__BASE_IMAGE": f"{front.host}/{names[0]}",
        }
    )
    home = client.server.home

    def check(name):
        sandbox = client.create(name)
        hashes = output(sandbox, "test ! -e /gone && sha256sum /shared /own").split()[::2]
        wanted = contents("shared", 4), contents(name, size_mb)
        assert hashes == [hashlib.sha256(data).hexdigest() for data in wanted]
        sandbox.kill()

    def build(name):
        client.build(Template().from_image(f"{front.host}/{name}"), name)

    for work in (build, check):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(work, names))
        wait_until(lambda: bytes_in(home / "volume/files") <= budget_mb * MIB)
        wait_until(lambda: not deleted_but_attached(home))
    fetched = [each.path for each in front.requests if each.method == "GET"]
    assert sum(path.endswith(base.blob.digest) for path in fetched) == 1
    assert bytes_in(home / "store/chunks") < 1.15 * (count * size_mb + 6) * MIB


def test_sandboxes_of_two_images_read_their_base_through_one_cache(server, tmp_path):
    client, sandboxes = Client(server), []
    base = busybox_layer(file("shared", contents("shared", 1)))
    for name in ("one-cache-a", "one-cache-b"):
        image = oci.Image([base, layer(file("own", name))])
        layout = oci.write_layout(tmp_path / name, {f"localhost/{name}": image.manifest()})
        assert server.aenv("image", "import", str(layout)).returncode == 0
        client.build(Template().from_image(f"localhost/{name}"), name)
        sandboxes.append(client.create(name))
    server.stop()
    server.start()
    sandboxes += fork(sandboxes[0])
    client.cycle(sandboxes[1])
    assert [output(each, "cat /own")[-1] for each in sandboxes] == ["a", "b", "a"]
    (disk,) = small_files_with(contents("shared", 1)[:4096], server.home / "volume/files")
    if recorded_vmm(server.home) == "container":
        devices = subprocess.check_output(["losetup", "--noheadings", "--associated", disk])
        assert len(devices.splitlines()) == 1
    for sandbox in sandboxes:
        sandbox.kill()
