"""Layers come out as under Docker, and stay inside their root."""

import os
import stat
import struct
import subprocess
import tarfile
from dataclasses import replace

import pytest
import zstandard

from aenv_core.model.errors import CorruptDataError, ImageError
from tests.support import oci
from tests.support.oci import Layer, file, folder, hard_link, layer, opaque, symlink, whiteout

NO_ID = 0xFFFFFFFF
ACL = struct.pack("<I", 2) + b"".join(
    struct.pack("<HHI", *rule)
    for rule in [(1, 7, NO_ID), (2, 7, 1234), (4, 5, NO_ID), (16, 7, NO_ID), (32, 5, NO_ID)]
)


@pytest.fixture
def unpack(home, registry):
    return lambda *layers: home.pull(registry.push("layers", oci.Image(layers)))


def tree(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def facts(path):
    status = path.lstat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


async def test_owners_modes_times_and_attributes_are_kept(unpack):
    attributes = {"security.capability": oci.NET_RAW_CAPABILITY, "user.raw": b"\xff\0\n=x"}
    root = await unpack(
        layer(
            folder("home/user", 0o700, uid=1000, gid=1001, uname="root"),
            file("home/user/late", "x", uid=3_000_000),
            file("su", "x", mode=0o6755, uid=5, gid=6),
            file("ping", "x", mode=0o755, uid=7, xattrs=attributes),
            symlink("link", "/nowhere", uid=8, gid=9),
            folder("tmp", 0o1777),
            oci.entry("fifo", tarfile.FIFOTYPE),
            oci.entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
        ),
        layer(file("tmp/from-above")),
    )
    assert facts(root / "home") == (0o755, 0, 0)
    assert facts(root / "home/user") == (0o700, 1000, 1001)
    assert facts(root / "home/user/late") == (0o644, 3_000_000, 0)
    assert facts(root / "su") == (0o6755, 5, 6)
    assert facts(root / "link")[1:] == (8, 9)
    assert facts(root / "tmp") == (0o1777, 0, 0)
    assert {name: os.getxattr(root / "ping", name) for name in attributes} == attributes
    assert (root / "fifo").is_fifo()
    assert (root / "null").stat().st_rdev == os.makedev(1, 3)
    for name in ("home/user", "su", "link", "tmp"):
        assert (root / name).lstat().st_mtime == oci.MTIME


async def test_nothing_is_inherited_from_the_host(unpack, home):
    home.host.home.mkdir()
    os.chown(home.host.home, 0, 4321)
    home.host.home.chmod(0o2775)
    os.setxattr(home.host.home, "system.posix_acl_default", ACL)
    umask = os.umask(0o077)
    try:
        root = await unpack(layer(folder(".", 0o700, uid=9), file("implied/file")))
    finally:
        os.umask(umask)
    assert tree(root) == ["implied", "implied/file"]
    assert facts(root) == facts(root / "implied") == (0o755, 0, 0)
    assert [os.listxattr(path) for path in (root, *root.rglob("*"))] == [[], [], []]


async def test_an_images_own_acls_and_lost_and_found_stay(unpack):
    acls = {"system.posix_acl_default": ACL, "system.posix_acl_access": ACL}
    root = await unpack(
        layer(folder("shared", 0o775, xattrs=acls), file("shared/plain"), file("lost+found/x"))
    )
    assert {name: os.getxattr(root / "shared", name) for name in acls} == acls
    assert os.listxattr(root / "shared/plain") == []
    assert (root / "lost+found/x").exists()


async def test_attributes_that_steer_the_host_are_dropped_and_logged(unpack, home):
    steering = folder("d", xattrs={"trusted.overlay.redirect": b"/etc"})
    root = await unpack(layer(steering, symlink("link", "d", xattrs={"user.on-link": b"1"})))
    assert os.listxattr(root / "d") == []
    assert "without its attributes trusted.overlay.redirect, user.on-link" in home.log[-1]


async def test_whiteouts_hide_only_lower_layers(unpack):
    lower = ["gone", "kept", "tree/a/b", "opaque/old", "opaque/sub/old", "again/old", "device"]
    root = await unpack(
        layer(*map(file, lower), symlink("link", "kept")),
        layer(
            whiteout("gone"),
            whiteout("tree"),
            whiteout("link"),
            whiteout("never/there"),
            whiteout("kept/under-a-file"),
            file("opaque/sub/before"),
            opaque("opaque"),
            file("opaque/after"),
            file("again/new"),
            whiteout("again"),
            oci.entry("device", tarfile.CHRTYPE),
            file(".wh..wh.plnk/1.2"),
        ),
    )
    assert tree(root) == [
        *("again", "again/new", "kept"),
        *("opaque", "opaque/after", "opaque/sub", "opaque/sub/before"),
    ]


async def test_an_opaque_root_hides_everything(unpack):
    assert tree(await unpack(layer(file("old")), layer(file("new"), opaque(".")))) == ["new"]


async def test_an_entry_replaces_one_of_another_type_but_folders_merge(unpack):
    root = await unpack(
        layer(
            *(file("a/inner"), file("b"), file("target", "kept"), symlink("c", "target")),
            *(folder("d", xattrs={"user.old": b"1"}), file("d/old"), symlink("e", "d")),
        ),
        layer(file("a"), folder("b"), file("c", "new"), folder("d", 0o750), folder("e")),
        layer(file("f/one"), file("f"), folder("f"), file("f/two/three")),
    )
    assert tree(root) == ["a", "b", "c", "d", "d/old", "e", "f", "f/two", "f/two/three", "target"]
    assert (root / "b").is_dir()
    assert (root / "target").read_text() == "kept"
    assert (facts(root / "d")[0], os.listxattr(root / "d")) == (0o750, [])


async def test_hard_links(unpack):
    root = await unpack(
        layer(
            file(
                "a", "shared", mode=0o4755, xattrs={"security.capability": oci.NET_RAW_CAPABILITY}
            ),
            *(hard_link(name, "a") for name in ("b", "deleted", "rewritten", "a")),
            file("replaced", "old"),
        ),
        layer(hard_link("replaced", "/b"), whiteout("deleted"), file("rewritten", "own")),
    )
    assert len({(root / name).stat().st_ino for name in ("a", "b", "replaced")}) == 1
    assert (root / "a").stat().st_nlink == 3
    assert facts(root / "replaced")[0] == 0o4755
    assert os.listxattr(root / "replaced") == ["security.capability"]
    assert [(root / name).read_text() for name in ("replaced", "rewritten")] == ["shared", "own"]


async def test_no_path_or_symlink_leads_out_of_the_root(unpack, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "victim").write_text("safe")
    before = (outside / "victim").stat()
    climb = "../" * 20 + str(outside)
    root = await unpack(
        layer(symlink("absolute", outside), symlink("relative", climb)),
        layer(whiteout("absolute/victim"), opaque("relative")),
        layer(
            *(file("absolute/1"), file("relative/2"), file(f"{climb}/3"), file(f"/{outside}/4")),
            *(symlink("last", outside / "victim"), file("last", "overwritten", mode=0o777)),
        ),
    )
    assert tree(outside) == ["victim"]
    assert (outside / "victim").stat() == before
    assert tree(root / outside.relative_to("/")) == ["1", "2", "3", "4"]
    for target in (outside / "victim", f"{climb}/victim", "absolute/victim"):
        with pytest.raises(ImageError, match="which does not exist"):
            await unpack(layer(symlink("absolute", outside), hard_link("stolen", target)))


async def test_odd_names_survive(unpack):
    names = ["caf\udce9", "日本語", "-rf", "new\nline", "x" * 255, "deep/" * 200 + "end"]
    root = await unpack(layer(*(file(name, "x") for name in names)))
    assert [(root / name).read_text() for name in names] == ["x"] * len(names)


@pytest.mark.parametrize("tar_format", ["gnu", "posix"])
async def test_a_huge_sparse_file_from_gnu_tar_stays_sparse(unpack, home, tmp_path, tar_format):
    marks = {0: b"start", 5 << 30: b"beyond 32 bits"}
    with (tmp_path / "sparse").open("wb") as sparse:
        for offset, mark in marks.items():
            os.pwrite(sparse.fileno(), mark, offset)
        sparse.truncate(6 << 30)
    command = ["tar", "-cS", f"--format={tar_format}", "-C", tmp_path, "sparse"]
    root = await unpack(Layer.of(subprocess.check_output(command)))
    with (root / "sparse").open("rb") as sparse:
        assert {at: os.pread(sparse.fileno(), len(marks[at]), at) for at in marks} == marks
    assert (root / "sparse").stat().st_size == 6 << 30
    assert home.disk.stat().st_size < 64 << 20


async def test_the_disk_has_room_for_many_files_and_large_ones(unpack):
    large = os.urandom(1 << 20) * 40
    small = [file(f"{n % 7}/{n:0200}", "x", xattrs={"user.n": b"%0300d" % n}) for n in range(4000)]
    root = await unpack(layer(file("large", large), *small, compression="zstd"))
    assert len(tree(root)) == 4008
    assert (root / "large").read_bytes() == large


async def test_every_compression_and_ending_of_a_tar(unpack):
    framed = oci.tar(file("frames", "x" * 5000))
    skippable = struct.pack("<II", 0x184D2A50, 3) + b"toc"
    frames = skippable + zstandard.compress(framed[:700]) + zstandard.compress(framed[700:])
    repeated = layer(file("repeated"))
    root = await unpack(
        *(layer(file(kind), compression=kind) for kind in ("gzip", "zstd", "plain")),
        Layer(
            oci.Blob("application/vnd.oci.image.layer.v1.tar+zstd", frames), oci.digest_of(framed)
        ),
        Layer.of(oci.tar(file("unpadded", "abc"))[:515]),
        Layer.of(b""),
        *(layer(), repeated, layer(whiteout("repeated")), repeated),
    )
    assert tree(root) == ["frames", "gzip", "plain", "repeated", "unpadded", "zstd"]
    assert (root / "unpadded").read_text() == "abc"


def _damaged_layers():
    data = oci.tar(file("a", "x" * 2000), file("b"))
    yield pytest.param(replace(Layer.of(data), diff_id=oci.digest_of(b"other")), id="diff id")
    yield pytest.param(Layer.of(b"not a tar" * 100), id="no tar")
    yield pytest.param(Layer.of(data[:2400]), id="cut file")
    yield pytest.param(Layer.of(data[:2560] + b"?" * 512 + data[3072:]), id="second header")
    for compression in ("gzip", "zstd"):
        whole = Layer.of(data, compression)
        cut = replace(whole.blob, data=whole.blob.data[:-20])
        yield pytest.param(replace(whole, blob=cut), id=f"cut {compression}")


@pytest.mark.parametrize("damaged", list(_damaged_layers()))
async def test_a_damaged_layer_is_reported(unpack, damaged):
    with pytest.raises(CorruptDataError, match=rf"layer {damaged.blob.digest[7:19]} is corrupt"):
        await unpack(layer(file("good")), damaged)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([file("a/.wh...")], "names no file"),
        ([file(".wh.a/b")], "inside a whiteout"),
        ([file("a", uid=2**32)], "out of range"),
        ([file("a"), file("a/b\nc")], "a/b c: Not a directory"),
        ([symlink("a", "a"), file("a/b")], "Too many levels"),
        ([file("x" * 256)], "too long"),
        ([folder("d"), hard_link("a", "d")], "not permitted"),
        ([oci.entry("a", b"?")], "not supported"),
        ([file("a", xattrs={"user.big": b"x" * 70000})], "cannot set the attribute user.big"),
    ],
)
async def test_an_impossible_entry_is_named(unpack, entries, message):
    with pytest.raises(ImageError, match=rf"^cannot unpack layer \w+: .*{message}.*\Z"):
        await unpack(layer(*entries))


async def test_the_size_limit_counts_all_layers_unpacked(unpack, home):
    home.settings["max_size_mb"] = 3
    with pytest.raises(ImageError, match=r"images\.max_size_mb"):
        await unpack(*(layer(file(name, bytes(2 << 20))) for name in "ab"))
