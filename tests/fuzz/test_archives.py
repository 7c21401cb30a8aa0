"""Damaged and hostile tars, as an image's layers and as a build's uploads."""

import bz2
import gzip
import json
import lzma
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import zstandard

from aenv_core.guest.client import once
from aenv_core.model.errors import InvalidRequestError
from aenv_core.templates.copying import entries
from aenv_core.templates.copying.context import ContextTree, select_step_files
from aenv_core.templates.uploads import Uploads
from tests.fuzz.cases import batches, case, damaged, numbers
from tests.support import oci
from tests.support.envd import status_kb

PARTS = [
    "a",
    "a",
    "b",
    "b",
    "c",
    "..",
    ".",
    "canary",
    ".wh.a",
    ".wh.canary",
    ".wh..wh..opq",
    "\udcff",
]
KINDS = [b"0", b"0", b"0", b"5", b"5", b"2", b"2", b"1", b"3", b"6"]
NUMBERS = ["-1", "-512", "0", "1", "512", "nan", "inf", "1e400", "", "x", str(2**63), "9" * 400]
RECORDS = ["size", "mtime", "uid", "gid", "path", "linkpath", "hdrcharset", "SCHILY.xattr.user.a"]
RECORDS += [f"GNU.sparse.{name}" for name in ("size", "realsize", "map", "name", "offset")]
SPARSE = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
# Where a header has its mode, owner, size, time, device and old sparse map, and their widths.
NUMERIC_FIELDS = [
    (100, 8),
    (108, 8),
    (124, 12),
    (124, 12),
    (136, 12),
    (329, 8),
    (386, 12),
    (483, 12),
]
COMPRESSORS = [
    lambda data: gzip.compress(data, 1, mtime=0),
    lambda data: bz2.compress(data, 1),
    lambda data: lzma.compress(data, preset=0),
    zstandard.compress,
]


def some_entry(chance, canary):
    def path():
        top = chance.choice(["", "", "", "", "/", "../", "../canary/", f"{canary}/"])
        return top + "/".join(chance.choices(PARTS, k=chance.randint(1, 3)))

    kind = chance.choice(KINDS)
    data = chance.choice([b"", b"1\n0\n5\n".ljust(517, b"\0"), b"x" * 700]) if kind == b"0" else b""
    target = chance.choice([path(), path(), "..", str(canary), f"{canary}/a"])
    info, _ = oci.entry(path(), kind, data, linkname=target, mode=chance.getrandbits(12))
    if chance.random() < 0.15:
        info.pax_headers = dict(chance.choice([{}, {}, SPARSE]))
        for name in chance.choices(RECORDS, k=2):
            count = 2 if name.endswith("map") else 1
            info.pax_headers[name] = ",".join(chance.choices(NUMBERS, k=count))
    return info, data


def with_a_false_header(chance, tar):
    """Its checksum is right, so that the reader goes on to believe it."""
    start = chance.choice(
        [at for at in range(0, len(tar), 512) if tar.startswith(b"ustar", at + 257)]
    )
    header = bytearray(tar[start : start + 512])
    for at, width in chance.choices(NUMERIC_FIELDS, k=chance.randrange(3)):
        odd = [
            b"\xff" * width,
            b"\x80".ljust(width, b"\xff"),
            b"7" * width,
            b"1".rjust(width, b"0"),
        ]
        header[at : at + width] = chance.choice(odd)
    if chance.random() < 0.5:
        header[156], header[482] = chance.choice(b"01257SLKxg?"), chance.randrange(2)
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return tar[:start] + header + tar[start + 512 :]


def some_tar(chance, canary):
    """As it is stored, and what that was made from."""
    members = [some_entry(chance, canary) for _ in range(chance.randint(1, 6))]
    tar = oci.tar(*members).rstrip(b"\0")
    tar += bytes(-len(tar) % 512 + 1536)
    tar = with_a_false_header(chance, tar) if chance.random() < 0.3 else damaged(chance, tar, 0.2)
    if chance.random() < 0.7:
        return tar, tar
    return damaged(chance, chance.choice(COMPRESSORS)(tar), 0.6), tar


def state_of(folder):
    """Any write, link or change of owner moves a ctime."""
    return {path: path.lstat().st_ctime_ns for path in [folder, *folder.rglob("*")]}


@contextmanager
def unpacker(root, blobs):
    def unpack(stored, tar):
        (blobs / "sha256:0").write_bytes(stored)
        worker.stdin.write(f"sha256:0 {oci.digest_of(tar)}\n")
        worker.stdin.flush()
        return json.loads(worker.stdout.readline())

    root.mkdir()
    command = [
        sys.executable,
        "-P",
        "-Xutf8",
        "-m",
        "aenv_core.images.worker",
        root,
        blobs,
        "9" * 9,
        "9" * 9,
    ]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as worker:
        try:
            # Whiteouts follow, so first make sure, harmlessly, that its root is not the host's.
            probe = oci.tar(oci.file(str(blobs / "probe")))
            assert unpack(probe, probe)["outcome"] == "unpacked"
            assert (root / blobs.relative_to("/") / "probe").exists()
            yield unpack
            assert status_kb(Path(f"/proc/{worker.pid}/status").read_text(), "VmHWM") < 200 << 10
        finally:
            worker.kill()
            worker.wait()
            subprocess.run(["rm", "-rf", "--one-file-system", root], check=True)


def test_layers(tmp_path, outcomes):
    root, blobs, canary = (tmp_path / name for name in ("root", "blobs", "canary"))
    for folder in blobs, canary:
        folder.mkdir()
    (canary / "a").write_text("untouched")
    before = state_of(canary)
    # Each layer lands on what the earlier ones have left.
    for batch in batches(1000, 2000):
        with unpacker(root, blobs) as unpack:
            for number in batch:
                with case(number) as chance:
                    if number % 20 == 0:
                        unpack(*[oci.tar(oci.opaque("."))] * 2)
                    reply = unpack(*some_tar(chance, canary))
                    outcomes[reply["outcome"]] += 1
                    # The worker reports by its repr an error that nobody expected.
                    assert not re.match(r"cannot unpack layer \w*: \w+\(", reply["message"]), reply
                    assert state_of(canary) == before
    assert sorted(os.listdir(tmp_path)) == ["blobs", "canary"]
    assert os.listdir(blobs) == ["sha256:0"]
    assert outcomes.keys() == {"unpacked", "corrupt", "failed"}


def as_builds_read_it(tar):
    yield from entries.copied(tar, [(each, "/to") for each in select_step_files(tar, ".", None)])
    selections = ContextTree(tar).select(".")
    yield from entries.copied(tar, [(each, "/to") for each in selections])


async def test_uploads(tmp_path, outcomes, monkeypatch):
    monkeypatch.setattr("aenv_core.templates.uploads.sync", lambda _: None)
    uploads, name = Uploads(tmp_path, max_mb=1), "0" * 64
    uploads.open()
    for number in numbers(400):
        with case(number) as chance:
            stored, _ = some_tar(chance, "/canary")
            try:
                await uploads.put("owner", name, once(stored))
                outcomes["accepted"] += 1
                assert sum(map(len, as_builds_read_it(uploads.path("owner", name)))) < 3 << 20
                outcomes["copied"] += 1
            except InvalidRequestError:
                outcomes["refused"] += 1
            # A tar that ADD finds inside a sound upload is checked by nothing before.
            if number % 3 == 0:
                await uploads.put("owner", name, once(oci.tar(oci.file("inner", stored))))
                add(uploads.path("owner", name), outcomes)
    assert os.listdir(tmp_path / "drafts") == []
    assert outcomes.keys() >= {"copied", "refused", "added", "not added"}


def add(context, outcomes):
    (inner,) = ContextTree(context).select("inner")
    try:
        if entries.is_archive(context, inner):
            # A guest's full disk ends a sparse file of any size.
            for _ in zip(range(50), entries.unpacked(context, inner, "/to"), strict=False):
                pass
            outcomes["added"] += 1
    except InvalidRequestError:
        outcomes["not added"] += 1
