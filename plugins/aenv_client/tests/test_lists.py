from io import BytesIO

import pytest

from aenv_client.cli.lists import read_list
from aenv_core.host.terminal import Failure

CLEAN = "team/a:1\nb\n"


def read(data):
    file = BytesIO(data)
    file.name = "list.txt"
    return list(read_list(file))


@pytest.mark.parametrize(
    "data",
    [
        *(CLEAN.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
        *(CLEAN.replace("\n", end).encode() for end in ("\r\n", "\r", " \t\n\n", ";;\n", "\xa0\n")),
        b"".join(line.encode("utf-8-sig") for line in CLEAN.splitlines(keepends=True)),
        b'# a set\n"team/a:1",\nb # the last\nteam/a:1',
    ],
)
def test_a_list_reads_however_it_was_saved(data):
    assert read(data) == ["team/a:1", "b"]


@pytest.mark.parametrize(("data", "words"), [(b"# none\n", "nothing"), (b"caf\xe9\n", "not UTF-8")])
def test_an_unusable_list_names_the_cause(data, words):
    with pytest.raises(Failure, match=words):
        read(data)
