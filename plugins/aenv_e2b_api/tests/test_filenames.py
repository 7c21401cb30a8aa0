import httpx
import pytest

from aenv_core.model.errors import InvalidRequestError
from aenv_e2b_api.envd.filenames import field_and_filename, quotings_of
from aenv_e2b_api.envd.multipart import FormReader

NODE = b"----formdata-undici-012345678901", "e2b-js-sdk/2.62.1"
PYTHON = b"0a" * 16, "e2b-python-sdk/2.68.0"
REQUESTS = b"0a" * 16, "python-requests/2.32.3"
GO = b"0a" * 30, "Go-http-client/1.1"


def read(writer, parameters):
    return field_and_filename(b'form-data; name="file"; ' + parameters, quotings_of(*writer))


@pytest.mark.parametrize(
    ("writer", "parameters", "name"),
    [
        (NODE, rb'filename="a%22b%0A%09%01"', 'a"b\n%09%01'),
        (NODE, rb'filename="\\a\\b;c\"', "\\\\a\\\\b;c\\"),
        (NODE, rb'filename="C:\a"', "C:\\a"),
        (NODE, rb'filename="a\"b%22"', 'a"b%22'),
        (REQUESTS, rb'filename="a%09\\"', "a%09\\\\"),
        (GO, rb'filename="a%22b\\"', "a%22b\\"),
        (PYTHON, b'filename="a\t%09"', "a\t%09"),
        (PYTHON, rb"""filename="a%22b"; filename*=UTF-8''a%2522b%C3%A9""", "a%22bé"),
        (PYTHON, rb"filename=a%22b", "a%22b"),
    ],
)
def test_only_the_escapes_of_the_forms_writer_are_undone(writer, parameters, name):
    assert read(writer, parameters) == ("file", name)


@pytest.mark.parametrize("name", ["\\\\a\\b", "C:\\a", 'a\\";b', "a\\%41"])
async def test_a_name_with_backslashes_arrives_whole(name):
    request = httpx.Request("POST", "http://unused.test", files={"file": (name, b"")})
    form = FormReader(request.headers["content-type"], aiter(request.stream))
    assert await form.next_file() == name


@pytest.mark.parametrize(
    "parameters", [b'filename="a', b'filename="a"b"', b'filename="\xff"', b"filename*=utf-8''%ff"]
)
def test_a_name_that_cannot_be_read_is_refused(parameters):
    with pytest.raises(InvalidRequestError):
        read(PYTHON, parameters)
