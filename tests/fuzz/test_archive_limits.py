"""Small archives that stand for very large ones."""

import gzip
import io
import tarfile

import pytest

from aenv_core.guest.client import once
from aenv_core.images import changeset
from aenv_core.images.tarstream import TarStream
from aenv_core.model.errors import ImageError, InvalidRequestError
from aenv_core.templates import uploads
from tests.support import oci
from tests.support.oci import file

NAME = "0" * 64
SPARSE = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": str(2**60)}


def long_names(count, size):
    header, _ = oci.entry("long", tarfile.GNUTYPE_LONGNAME, bytes(size))
    return (header.tobuf(tarfile.GNU_FORMAT) + bytes(size)) * count + oci.tar(file("a"))


ARCHIVES = {
    "packed zeros": (lambda: oci.tar(file("a", bytes(9 << 20))), "max_upload_mb"),
    "a hole": (lambda: oci.tar(file("a", b"0\n", pax_headers=SPARSE)), "max_upload_mb"),
    "a long map": (
        lambda: oci.tar(file("a", b"99999\n" + b"%0100d\n" % 0 * 50_000, pax_headers=SPARSE)),
        "a header is too large",
    ),
    "large headers in a row": (lambda: long_names(5, 1 << 20), "a header is too large"),
    "many headers in a row": (lambda: long_names(2000, 512), "a header is damaged"),
    "a long name": (lambda: oci.tar(file("a" * 4097)), "longer than 4096 bytes"),
    "a long link": (lambda: oci.tar(oci.symlink("a", "b" * 4097)), "longer than 4096 bytes"),
    "a step back": (lambda: oci.tar(file("a", pax_headers={"size": "-1536"})), "range|offset"),
    "no time": (lambda: oci.tar(file("a", pax_headers={"mtime": "nan"})), "out of range"),
    "many files": (lambda: oci.tar(*[file("a")] * 101), "over 100 files"),
    "many attributes": (
        lambda: oci.tar(*[file("a", xattrs={"user.a": b"x" * 60_000})] * 20),
        "names and attributes exceed 1 MiB",
    ),
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "_MAX_MEMBERS", 100)
    monkeypatch.setattr(uploads, "_MAX_DESCRIPTIONS", 1 << 20)
    store = uploads.Uploads(tmp_path, max_mb=8)
    store.open()
    return store


@pytest.mark.parametrize("kind", ARCHIVES)
async def test_an_upload_is_refused(store, tmp_path, kind):
    make, words = ARCHIVES[kind]
    with pytest.raises(InvalidRequestError, match=words):
        await store.put("owner", NAME, once(gzip.compress(make(), 1)))
    assert [path.name for path in tmp_path.rglob("*")] == ["drafts"]


async def test_an_upload_is_kept_unpacked_so_that_builds_can_seek_in_it(store):
    tar = oci.tar(file("a/" * 255 + "b", "content"))
    await store.put("owner", NAME, once(gzip.compress(tar)))
    assert store.path("owner", NAME).read_bytes() == tar


def test_a_layers_entries_are_counted():
    # An entry for the root is ignored, so this needs no chroot.
    tar = oci.tar(*[oci.folder(".")] * 3)

    def apply(max_entries):
        stream = TarStream(io.BufferedReader(io.BytesIO(tar)), oci.digest_of(tar), 1 << 20)
        changeset.Changeset(stream, max_entries).apply()

    apply(3)
    with pytest.raises(ImageError, match=r"more than \d+ entries"):
        apply(2)
