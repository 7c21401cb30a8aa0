"""An image of over 1 GB in a far registry, plain and converted, and nodes that use it."""

import json
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import Any

from e2b import Template

from benchmarks.bench import POOL_OFF, Bench
from benchmarks.clients import TEMPLATE, PlainClient
from benchmarks.far_registry import FarRegistry
from benchmarks.workloads import PREPARE, in_chroot
from tests.support import oci
from tests.support.server import Server

_NAME = "benchmark-large"
_PACKAGES = """apt-get install -y --no-install-recommends \
    default-jdk-headless g++ git golang-go python3-pandas python3-scipy && apt-get clean"""


class LargeImage:
    def __init__(self, bench: Bench, far: FarRegistry) -> None:
        self._bench, self.far = bench, far
        recipe = Template().from_template(TEMPLATE).run_cmd(PREPARE).run_cmd(_PACKAGES)
        bench.build(_NAME, recipe, memory_mb=4096)
        self.root = bench.copy_of(_NAME)
        archive = subprocess.check_output(["tar", "-cf", "-", "-C", self.root, "."])
        layer = oci.Layer.of(archive)
        self.size, self.packed_size, self._digest = (
            len(archive),
            len(layer.blob.data),
            layer.blob.digest,
        )
        self.plain = far.registry.push("plain", oci.Image([layer]))
        hosts = json.dumps(far.registry.plain_http)
        self._settings = {
            "AENV_IMAGES__PLAIN_HTTP": hosts,
            "AENV_IMAGES__TRUSTED_REGISTRIES": hosts,
        }

    def converted(self, count: int) -> Sequence[str]:
        """Convert the image `count` times. Each home's result differs, so none shares a layer."""
        names = [f"{self.far.registry.host}/converted-{number}" for number in range(count)]
        for name in names:
            with self.node("overlaybd") as server:
                self._bench.require_room()
                if (result := server.aenv("overlaybd", "convert", self.plain, name)).returncode:
                    raise RuntimeError(result.stderr)
        return names

    @contextmanager
    def node(self, storage: str, **settings: str) -> Iterator[Server]:
        """A new server, which has never seen the image."""
        chosen = {"AENV_BACKENDS__BLOCK_STORAGE": storage}
        with Server(POOL_OFF | self._settings | chosen | settings) as server:
            self._bench.rest()
            yield server

    def unpack_and_run(self, argv: Sequence[str]) -> str:
        """The least that a full pull must do: stream the layer into tar, and verify nothing."""
        folder = self._bench.folder / "unpacked"
        folder.mkdir()
        connection = HTTPConnection(self.far.registry.host)
        connection.request("GET", f"/v2/plain/blobs/{self._digest}")
        with subprocess.Popen(["tar", "-xzf", "-", "-C", folder], stdin=subprocess.PIPE) as tar:
            assert tar.stdin
            shutil.copyfileobj(connection.getresponse(), tar.stdin)
        connection.close()
        return in_chroot(folder, argv)

    def remove_unpacked(self) -> None:
        shutil.rmtree(self._bench.folder / "unpacked")


def start(server: Server, image: str) -> PlainClient:
    """Build a template on the image, and return a client with a sandbox of that template."""
    name = image.rpartition("/")[2]
    options: dict[str, Any] = server.sdk
    recipe = Template().from_image(image).set_user("root").set_workdir("/")
    Template.build(recipe, name, cpu_count=2, memory_mb=4096, **options)
    client = PlainClient(server)
    client.create(name)
    return client
