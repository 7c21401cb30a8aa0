import json
import stat
from dataclasses import replace

import httpx
import pytest

from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.guest import FileInfo
from aenv_e2b_api.envd.download import parse_range
from aenv_e2b_api.envd.entries import entry, xattrs_from
from aenv_e2b_api.envd.multipart import FormReader
from aenv_e2b_api.exchange import StatusError, encode_json

FILE = FileInfo("/a/b", stat.S_IFREG | 0o640, 3, "user", "staff", 1_000_000_005, None, {})


@pytest.mark.parametrize(
    ("header", "part"),
    [
        ("bytes=0-0", range(1)),
        ("bytes=2-", range(2, 10)),
        ("bytes=2-99", range(2, 10)),
        ("bytes=-3", range(7, 10)),
        ("bytes=-99", range(10)),
        ("bytes=0-1,4-5", None),
        ("lines=1-2", None),
        ("bytes=-", None),
    ],
)
def test_ranges(header, part):
    assert parse_range(header, 10) == part


@pytest.mark.parametrize("header", ["bytes=10-", "bytes=5-4", "bytes=-0"])
def test_a_range_outside_the_file_is_416(header):
    with pytest.raises(StatusError) as caught:
        parse_range(header, 10)
    assert (caught.value.status, caught.value.headers) == (416, [(b"content-range", b"bytes */10")])


def test_an_entry_shows_only_e2b_metadata():
    fields = entry(replace(FILE, xattrs={"user.e2b.kind": b"log", "user.other": b"x"}))
    assert fields["metadata"] == {"kind": "log"}
    assert fields["permissions"] == "-rw-r-----"
    assert fields["modifiedTime"] == "1970-01-01T00:00:01.000000005Z"


@pytest.mark.parametrize("nanoseconds", [-(10**30), 10**30])
def test_odd_names_and_times_still_make_a_valid_reply(nanoseconds):
    odd = replace(FILE, path="/a/\udcff", modified_ns=nanoseconds)
    fields = json.loads(encode_json(entry(odd)).decode())
    assert fields["name"] == "?"
    assert fields["modifiedTime"][:4] in ("1901", "9999")


@pytest.mark.parametrize(
    "header",
    [
        (b"x-metadata-", b"v"),
        (b"x-metadata-" + b"k" * 247, b"v"),
        (b"x-metadata-k", b"\xc3\xa9"),
        (b"x-metadata-k", b"v" * 4087),
    ],
    ids=["no key", "long key", "not ASCII", "too much"],
)
def test_bad_metadata_is_refused(header):
    with pytest.raises(InvalidRequestError, match="metadata"):
        xattrs_from([header])


@pytest.mark.parametrize("name", ["".join(map(chr, range(1, 128))), "/a%20b%1B%0a", "/a\\b\\"])
async def test_a_filename_arrives_as_the_sdk_was_given_it(name):
    request = httpx.Request("POST", "http://unused.test", files={"file": (name, b"")})
    form = FormReader(request.headers["content-type"], aiter(request.stream))
    assert await form.next_file() == name
