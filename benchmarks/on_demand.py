"""Images that load on demand, beside full pulls and local disks."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.bench import Bench, expect, in_turns, milliseconds
from benchmarks.far_registry import far_registry
from benchmarks.host import say
from benchmarks.large_image import LargeImage, start
from benchmarks.peers import output_of
from benchmarks.report import Row
from benchmarks.workloads import WORKLOADS, in_chroot, timed

_PYTHON = ["/usr/bin/python3", "-c", "import json; print(json.dumps(6 * 7))"]
_CHECKSUM = "find /usr -type f -print0 | LC_ALL=C sort -z | xargs -0 cat | cksum"
_DROP_CACHES = "/proc/sys/vm/drop_caches"
_IMAGES = 3
_LARGE_FILES = 6


def on_demand(bench: Bench) -> Iterator[Row]:
    with far_registry() as far:
        image = LargeImage(bench, far)
        say(f"the image has {image.size >> 20} MiB, and {image.packed_size >> 20} MiB with gzip")
        converted = image.converted(_IMAGES)
        yield from _cold(bench, image, converted[0])
        yield from _crowded(image, converted)
        with image.node("overlaybd") as lazy, image.node("local") as local:
            ours, theirs = start(lazy, converted[0]).run, start(local, image.plain).run
            bench.rest()
            for name, work in WORKLOADS.items():
                bench.require_room()
                measures = (partial(timed, run, work) for run in (ours, theirs))
                cached, on_local = in_turns(bench.count(15), *measures)
                yield Row(f"{name}, cached", cached, "`local`", on_local, "ms", 1.15)
            yield _sequential(bench, image, ours)


def _cold(bench: Bench, image: LargeImage, converted: str) -> Iterator[Row]:
    fetched: dict[str, list[float]] = {"overlaybd": [], "local": []}

    def on_a_new_node(storage: str, name: str) -> float:
        with image.node(storage) as server:
            before = image.far.sent_bytes()
            took = milliseconds(lambda: expect(start(server, name).run(_PYTHON), "42\n"))
            bench.rest()  # so that what the node reads ahead counts too
            fetched[storage].append((image.far.sent_bytes() - before) / (1 << 20))
        return took

    def bare() -> float:
        took = bench.rested(lambda: expect(image.unpack_and_run(_PYTHON), "42\n"))
        image.remove_unpacked()
        return took

    ours, local, theirs = in_turns(
        bench.count(3),
        partial(on_a_new_node, "overlaybd", converted),
        partial(on_a_new_node, "local", image.plain),
        bare,
    )
    name = "Cold node: build, create and a Python command"
    yield Row(name, ours, "full pull with `local`", local, "ms", 0.2)
    yield Row(name, ours, "download into `tar`, chroot", theirs, "ms", 0.2)
    ours, local = fetched["overlaybd"][1:], fetched["local"][1:]
    yield Row("Cold node: bytes fetched", ours, "full pull", local, "MiB", 0.1)


def _crowded(image: LargeImage, converted: Sequence[str]) -> Iterator[Row]:
    """All images run at once, and each has its programs and libraries read and checked."""
    limit_mb = len(converted) * (image.size >> 20) // 10
    argv = ["/bin/sh", "-c", _CHECKSUM]
    wanted = in_chroot(image.root, argv)
    with (
        image.node("overlaybd", AENV_PLUGINS__OVERLAYBD__CACHE_MB=str(limit_mb)) as server,
        _sizes_of(server.home / "overlaybd/cache") as sizes,
    ):
        clients = [start(server, name) for name in converted]
        for client in clients:
            expect(client.run(argv), wanted)
        for client in clients:
            expect(client.run(_PYTHON), "42\n")
    name = f"{len(converted)} images, 10 times the cache's limit, read and checked: its peak size"
    yield Row.alone(name, [max(sizes) / (1 << 20)], "MiB", limit_mb)


@contextmanager
def _sizes_of(folder: Path) -> Iterator[list[int]]:
    sizes: list[int] = []
    done = threading.Event()

    def watch() -> None:
        while not done.wait(0.2):
            blocks = folder.stat().st_blocks
            for entry in list(os.scandir(folder)):  # listed first, or a replacement counts twice
                with suppress(FileNotFoundError):
                    blocks += entry.stat().st_blocks
            sizes.append(blocks * 512)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield sizes
    finally:
        done.set()
        watcher.join()


def _sequential(bench: Bench, image: LargeImage, ours: Callable[[Sequence[str]], str]) -> Row:
    listing = output_of("find", image.root / "usr", "-type", "f", "-printf", "%s /usr/%P\n")
    files = [(int(line.split()[0]), line.split()[1]) for line in listing.splitlines()]
    sizes, names = zip(*sorted(files)[-_LARGE_FILES:], strict=True)

    def rate(run: Callable[[Sequence[str]], str]) -> float:
        bench.rest()
        if run is ours and bench.vmm != "container":  # a microVM has a page cache of its own
            run(["/bin/sh", "-c", f"echo 3 > {_DROP_CACHES}"])
        Path(_DROP_CACHES).write_text("3")
        run(["/bin/cat", "/dev/null"])
        return float(sum(sizes) >> 20) / timed(run, f"cat {' '.join(names)} >/dev/null") * 1000

    with _on_a_loop_device(bench, image.root) as root:
        measures = (partial(rate, run) for run in (ours, partial(in_chroot, root)))
        cached, theirs = in_turns(bench.count(7), *measures)
    name = f"Read {sum(sizes) >> 20} MiB of large files from the disk cache, page cache dropped"
    return Row(name, cached, "loop device", theirs, "MiB/s", 0.5)


@contextmanager
def _on_a_loop_device(bench: Bench, files: Path) -> Iterator[Path]:
    disk, root = bench.folder / "peer.ext4", bench.folder / "peer"
    root.mkdir()
    output_of("mke2fs", "-q", "-t", "ext4", "-d", files, disk, "4G")
    output_of("mount", "-o", "loop", disk, root)
    try:
        yield root
    finally:
        output_of("umount", root)
        disk.unlink()
