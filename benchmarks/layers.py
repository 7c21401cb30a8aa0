"""Many images on one base: the disk that they take, and how soon one more of them runs."""

import json
import os
import random
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from e2b import Template

from aenv_core.snapshots.volume import Volume
from benchmarks.bench import POOL_OFF, Bench, expect, in_turns, wait_until
from benchmarks.clients import PlainClient
from benchmarks.report import Row
from tests.support import oci
from tests.support.registry import Registry
from tests.support.server import Server

_MIB = 1 << 20
_OWN_MIB = 20
_FILE_BYTES = 128 << 10
_FIRST_OUTPUT = ["/bin/cat", "/name"]


def _files(folder: str, size_mb: int) -> list[oci.Entry]:
    """Random bytes, so that compression hides no second copy."""
    randomness = random.Random(folder)
    numbers = range(size_mb * _MIB // _FILE_BYTES)
    return [oci.file(f"{folder}/{n // 64}/{n}", randomness.randbytes(_FILE_BYTES)) for n in numbers]


class _Family:
    """Images in a repository each, as SWE-bench's are."""

    def __init__(self, registry: Registry, base_mb: int) -> None:
        self._registry = registry
        self._base = oci.busybox_layer(*_files("base", base_mb))
        self._numbers = count()
        self.unique_bytes = base_mb * _MIB + oci.BUSYBOX.stat().st_size
        registry.push("base", oci.Image([self._base]))

    def push_next(self) -> str:
        """Returns the image's repository, which its file /name also holds."""
        name = f"task-{next(self._numbers)}"
        own = oci.layer(oci.file("name", name), *_files(name, _OWN_MIB))
        self._registry.push(name, oci.Image([self._base, own]), mounting_from="base")
        self.unique_bytes += _OWN_MIB * _MIB
        return name


class _Buildah:
    def __init__(self, folder: Path, registry: Registry) -> None:
        self._host = registry.host
        self._env = {"PATH": os.environ["PATH"], "HOME": str(folder), "TMPDIR": str(folder)}
        self._storage = [f"--root={folder}/root", f"--runroot={folder}/run"]
        folder.mkdir()

    def call(self, *arguments: str) -> str:
        command = ["buildah", *self._storage, "--storage-driver=overlay", *arguments]
        return subprocess.check_output(command, env=self._env, text=True)

    def first_output(self, name: str) -> str:
        """With `chroot`, its quickest isolation, which sets up no network or cgroup."""
        container = self.call("from", "--quiet", "--tls-verify=false", f"{self._host}/{name}")
        return self.call("run", "--isolation=chroot", container.strip(), *_FIRST_OUTPUT)


def _allocated_mb(path: Path) -> float:
    total = 0
    for each in (path, *path.rglob("*")):
        with suppress(FileNotFoundError):
            total += each.stat().st_blocks * 512
    return total / _MIB


def _used_mb(bench: Bench, server: Server, templates: int) -> tuple[float, float]:
    """The node's copies and the store, once the store has that many templates."""
    wait_until(lambda: len(list(server.home.glob("store/manifests/*"))) >= templates, 0.5)
    bench.rest()
    Volume(server.home).release_deleted(thorough=True)
    bench.rest()
    # Without an XFS file to ask, blocks that files share count for each.
    xfs = server.home / "volume.xfs"
    copies = _allocated_mb(xfs if xfs.exists() else server.home / "volume/files")
    return copies, _allocated_mb(server.home / "store")


def layers(bench: Bench) -> Iterator[Row]:
    images = bench.count(200)
    with Registry() as registry:
        family = _Family(registry, bench.count(1024))
        settings = POOL_OFF | {"AENV_IMAGES__PLAIN_HTTP": json.dumps(registry.plain_http)}
        with Server(settings) as server:
            client, options = PlainClient(server), dict[str, Any](server.sdk)
            before = _used_mb(bench, server, 1)
            for _ in range(images):
                bench.require_room()
                name = family.push_next()
                Template.build(Template().from_image(f"{registry.host}/{name}"), name, **options)
            after = _used_mb(bench, server, 1 + images)
            copies, store = (new - old for old, new in zip(before, after, strict=True))
            unique, name = [family.unique_bytes / _MIB], f"{images} images on one base"
            yield Row(f"{name}: disk used", [copies + store], "unique bytes", unique, "MiB", 1.3)
            yield Row(f"{name}: of that, the store", [store], "unique bytes", unique, "MiB")
            yield _one_more(bench, family, registry, client)


def _one_more(bench: Bench, family: _Family, registry: Registry, client: PlainClient) -> Row:
    buildah = _Buildah(bench.folder / "buildah", registry)

    def ours() -> float:
        def first_output() -> None:
            client.create_from_image(f"{registry.host}/{name}")
            expect(client.run(_FIRST_OUTPUT), name)

        name = family.push_next()
        took = bench.rested(first_output)
        client.kill()
        return took

    def theirs() -> float:
        name = family.push_next()
        return bench.rested(lambda: expect(buildah.first_output(name), name))

    try:
        aenv, peer = in_turns(bench.count(15), ours, theirs)  # whose first round caches the base
    finally:
        buildah.call("rm", "--all")
    return Row("From one more image's name to a first output", aenv, "`buildah`", peer, "ms", 1)
