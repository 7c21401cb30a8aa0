"""An image's stack of disks shows what its one flat disk does, and shares only what it may."""

import asyncio
import os
import random
import stat
import subprocess
import tarfile
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace

import pytest

from aenv_core.host.tasks import cancel_and_wait
from aenv_core.images.manifest import Layer
from aenv_core.images.runs import plan_runs
from aenv_core.model.errors import CorruptDataError, ImageError
from aenv_core.model.snapshot import IMAGE, StoredFile
from aenv_core.templates.image_disks import ImageDisks
from tests.support import oci
from tests.support.envd import wait_until
from tests.support.oci import file, folder, hard_link, layer, opaque, symlink, whiteout
from tests.support.registry import HttpServer, Reply
from tests.unit.snapshots.depot import EMPTY, open_depot

BASE = layer(file("base", "shared"))


class Puller:
    def __init__(self, home, depot):
        self.home, self.depot = home, depot
        self.disks = ImageDisks(depot.snapshots, 8, nullcontext)

    async def pull(self, name):
        """Gives the paths of the disks, from the top down."""
        async with self.home.open(is_alone=False) as images:
            image = await images.resolve(name, None, self.home.log.append)
            with ExitStack() as held:
                files = await self.disks.stack(image, self.home.log.append, held)
        return [self.depot.snapshots.source.local_path(each) for each in files]

    def mount(self, disks):
        top = self.home.host.home / os.urandom(4).hex()
        lowers = [self.home.mount_checked(disk, top / disk.name) for disk in disks]
        options = f"ro,xino=on,lowerdir={':'.join(map(str, lowers))}"
        return self.home.mount(top / "root", "-t", "overlay", "-o", options, "overlay")


@pytest.fixture
async def puller(home, tmp_path):
    async with open_depot(tmp_path) as depot:
        yield Puller(home, depot)
        assert [*depot.volume.private.iterdir(), *home.scratch.glob("*")] == []


def described(root):
    """All that a layer can set, for each path, and which paths are one file."""
    found, inodes = {}, {}
    for parent, folders, files in os.walk(root):
        for path in (os.path.join(parent, name) for name in folders + files):
            status, name = os.lstat(path), os.path.relpath(path, root)
            content = os.readlink(path) if stat.S_ISLNK(status.st_mode) else status.st_rdev
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as opened:
                    content = opened.read()
            keys = os.listxattr(path, follow_symlinks=False)
            attributes = {key: os.getxattr(path, key, follow_symlinks=False) for key in keys}
            owner = status.st_uid, status.st_gid
            found[name] = status.st_mode, owner, status.st_mtime, attributes, content
            inodes.setdefault((status.st_dev, status.st_ino), set()).add(name)
    return found, sorted(map(sorted, inodes.values()))


async def check_against_flat(puller, registry, layers):
    name = registry.push("stacked", oci.Image(layers))
    stacked = described(puller.mount(await puller.pull(name)))
    assert stacked == described(await puller.home.pull(name))
    return stacked[0]


async def test_where_plain_stacking_would_differ(puller, registry):
    capability = {"security.capability": oci.NET_RAW_CAPABILITY}
    lowest = layer(
        *(folder("usr/lib"), symlink("lib", "usr/lib"), file("usr/lib/old")),
        *(folder("tmp", 0o1777), folder("home", 0o750, uid=5, xattrs={"user.kept": b"1"})),
        *(file("bin/a", "linked", mode=0o4755, xattrs=capability), hard_link("sbin/b", "bin/a")),
        *(file("alone", "x"), file("opaque/sub/old"), file("tree/a/b"), file("again/old")),
        *(file("to-folder"), file("to-file/inner"), file("lost+found/x"), file("device")),
    )
    middle = layer(
        *(file("lib/through-link"), whiteout("lib/old"), file("tmp/x"), file("home/x")),
        *(hard_link("c", "bin/a"), hard_link("d", "sbin/b"), hard_link("also", "alone")),
        *(file("opaque/sub/before"), opaque("opaque"), whiteout("tree"), whiteout("never/there")),
        *(file("again/new"), whiteout("again"), folder("to-folder"), file("to-file")),
        *(whiteout("lost+found"), oci.entry("device", tarfile.CHRTYPE)),
    )
    top = layer(file("tree/new"), folder("to-file"), file("c", "own"), hard_link("e", "d"))
    found = await check_against_flat(puller, registry, [lowest, middle, layer(), top])
    assert {"usr/lib/through-link", "tree/new"} <= found.keys()
    assert not {"usr/lib/old", "tree/a", "to-file/inner", "lost+found"} & found.keys()
    found = await check_against_flat(puller, registry, [lowest, layer(file("new"), opaque("."))])
    assert found.keys() == {"new"}


def random_layers(seed, count):
    """Keeps a few names in steady conflict. Only `d` and `e` hold others, so no layer fails."""
    choose, layers = random.Random(seed).choice, [layer(folder("d"), folder("e"), file("f"))]
    for number in range(count):
        entries = []
        for _ in range(6):
            path = choose(["d", "e", "d/d", "d/e", "e/d"])
            leaf, owner = f"{path}/{choose('abc')}", {"uid": number, "mtime": number}
            entries += choose(
                [
                    [file(leaf, str(number), **owner)],
                    [symlink(leaf, "../e", **owner)],
                    [folder(leaf, 0o700, **owner), file(f"{leaf}/{number}")],
                    [folder(path, 0o711, xattrs={f"user.{number}": b""}, **owner)],
                    [hard_link(leaf, "f")],
                    [whiteout(leaf)],
                    [whiteout(path)],
                    [opaque(path)],
                ]
            )
        layers.append(layer(*entries))
    return layers


@pytest.mark.parametrize(("seed", "count"), [(1, 6), (2, 60)])
async def test_random_layers(puller, registry, seed, count):
    assert len(await check_against_flat(puller, registry, random_layers(seed, count))) > 5


def downloads(front):
    asked = (each.path for each in front.requests if each.method == "GET")
    return [path.rpartition("/")[2] for path in asked if "/blobs/" in path]


async def test_concurrent_pulls_from_other_repositories_share_a_base(puller, registry, front):
    names = [f"own-{number}" for number in range(3)]
    for name in names:
        registry.push(name, oci.Image([BASE, layer(file(name))]))
    stacks = await asyncio.gather(*(puller.pull(f"{front.host}/{name}") for name in names))
    assert [len({*disks}) for disks in zip(*stacks, strict=True)] == [3, 1]
    assert downloads(front).count(BASE.blob.digest) == 1
    assert sorted(os.listdir(puller.mount(stacks[1]))) == ["base", "own-1"]
    assert await puller.pull(f"{front.host}/own-1") == stacks[1]


async def test_a_manifest_that_names_another_repositorys_layer_is_refused(puller, registry, front):
    def without_checking_manifests(request):
        if not request.path.endswith(BASE.blob.digest):
            request = replace(request, path=request.path.replace("claiming", "private"))
        return registry.forward(request)

    registry.push("private", oci.Image([BASE, layer(file("own"))]))
    await puller.pull(f"{front.host}/private")
    front.answer = without_checking_manifests
    with pytest.raises(ImageError, match="not found"):
        await puller.pull(f"{front.host}/claiming")


async def test_a_server_that_claims_to_have_a_layer_must_send_it(puller, registry):
    def claim(request):
        return Reply() if request.path.endswith(BASE.blob.digest) else registry.forward(request)

    await puller.pull(registry.push("claimed", oci.Image([BASE])))
    puller.home.settings["attempts"] = 1
    with HttpServer(claim) as other:
        puller.home.trust(other.host)
        with pytest.raises(CorruptDataError, match="less than"):
            await puller.pull(f"{other.host}/claimed")


async def test_a_registry_that_refuses_head_is_asked_for_one_byte(puller, registry, front):
    registry.push("headless", oci.Image([BASE]))
    first = await puller.pull(f"{front.host}/headless")
    front.answer = lambda asked: Reply(403) if asked.method == "HEAD" else registry.forward(asked)
    assert await puller.pull(f"{front.host}/headless") == first
    assert front.requests[-1].headers["Range"] == "bytes=0-0"


async def test_cached_layers_count_towards_the_size_limit(puller, registry):
    puller.home.settings["max_size_mb"] = 4
    layers = [layer(file(name, name * (3 << 20))) for name in "ab"]
    name = registry.push("large", oci.Image(layers))
    for _ in range(2):
        with pytest.raises(ImageError, match="max_size_mb"):
            await puller.pull(name)


async def test_a_lost_disk_is_made_again_under_those_that_remain(puller, registry):
    name = registry.push("lost", oci.Image([BASE, layer(whiteout("base"), file("own"))]))
    top, bottom = await puller.pull(name)
    bottom.unlink()
    disks = await puller.pull(name)
    assert disks[0] == top
    assert os.listdir(puller.mount(disks)) == ["own"]


async def test_a_damaged_lower_disk_is_replaced_from_the_store(puller, registry):
    (disk,) = await puller.pull(registry.push("damaged", oci.Image([BASE])))
    stored = StoredFile(disk.name, "ext4", disk.stat().st_size)
    await puller.depot.keep({}, base=replace(EMPTY, files={IMAGE: stored}))
    with disk.open("r+b") as damaged:
        damaged.write(bytes(4096))
    disks = await puller.pull(registry.push("damaged", oci.Image([BASE, layer(file("own"))])))
    assert sorted(os.listdir(puller.mount(disks))) == ["base", "own"]


async def test_a_cancelled_pull_leaves_no_mount(puller, registry, front):
    def stall(request):
        if request.path.endswith(own.blob.digest):
            released.wait()
        return registry.forward(request)

    def is_mounted():
        served = ["losetup", "--noheadings", "--associated", disk]
        return bool(subprocess.check_output(served))

    own, released, front.answer = layer(file("stalled")), threading.Event(), stall
    registry.push("stalled", oci.Image([BASE]))
    (disk,) = await puller.pull(f"{front.host}/stalled")
    registry.push("stalled", oci.Image([BASE, own]))
    pulling = asyncio.create_task(puller.pull(f"{front.host}/stalled"))
    try:
        await asyncio.to_thread(wait_until, is_mounted)
    finally:
        await cancel_and_wait(pulling)
        released.set()
    await asyncio.to_thread(wait_until, lambda: not is_mounted())


@pytest.mark.large
async def test_more_whiteouts_than_a_file_can_have_links(puller, registry):
    names = [f"d/{number % 300}/{number}" for number in range(66000)]
    layers = [layer(*map(file, names), file("d/0/kept")), layer(*map(whiteout, names))]
    root = puller.mount(await puller.pull(registry.push("many", oci.Image(layers))))
    assert [path.name for path in root.glob("d/*/*")] == ["kept"]


def planned(sizes_mb, limit=7):
    digests = [oci.digest_of(b"%d %d" % pair) for pair in enumerate(sizes_mb)]
    pairs = zip(digests, sizes_mb, strict=True)
    layers = [Layer(digest=digest, size=size << 20, diff_id=digest) for digest, size in pairs]
    runs = plan_runs(layers, "registry/", limit)
    assert len(runs) == min(limit, len(layers))
    assert [each for run in runs for each in run.layers] == layers
    return {run.key: sum(each.size for each in run.layers) >> 20 for run in runs}


@pytest.mark.parametrize(
    "shared", [[30, 300, 150, 0, 0, 0, 0, 0, 900, 0, 0], [20] * 50, [100, 1] * 12]
)
def test_images_with_more_layers_than_disks_still_share_nearly_all(shared):
    stored = {}
    for own in range(10, 210):
        stored |= planned([*shared, 0, own])
    assert sum(stored.values()) < 1.1 * (sum(shared) + sum(range(10, 210)))
