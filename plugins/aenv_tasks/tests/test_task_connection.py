import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_core.model.errors import SetupError
from aenv_tasks.connection import find_endpoint

LOCAL = "http://127.0.0.1:9"
OTHER = "https://aenv.invalid"


def local_server():
    return LOCAL, "home key"


@pytest.mark.parametrize(
    ("environ", "url", "key"),
    [
        ({}, LOCAL, "home key"),
        ({"E2B_API_URL": "", "E2B_API_KEY": "", "E2B_DOMAIN": "e2b.invalid"}, LOCAL, "home key"),
        ({"E2B_API_KEY": "given"}, LOCAL, "given"),
        ({"E2B_API_URL": "http://localhost:9/"}, LOCAL, "home key"),
        ({"E2B_API_URL": OTHER + "/", "E2B_API_KEY": "given\r\n"}, OTHER, "given"),
    ],
)
def test_the_variables_come_before_the_local_server(environ, url, key):
    endpoint = find_endpoint(environ, local_server)
    assert (endpoint.url, endpoint.key) == (url, key)


def test_the_homes_key_goes_to_no_other_server():
    with pytest.raises(SetupError, match="set E2B_API_KEY"):
        find_endpoint({"E2B_API_URL": OTHER}, local_server)


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "ftp://host", "http://", "http://host:port"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(SetupError, match="E2B_API_URL must look like"):
        find_endpoint({"E2B_API_URL": url, "E2B_API_KEY": "given"}, local_server)


def failure_of(folder, url):
    result = subprocess.run(
        [Path(sys.executable).with_name("aenv"), "tasks", "check", folder],
        env=os.environ | {"E2B_API_URL": url, "E2B_API_KEY": "e2b_00"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_no_server_or_no_task_is_one_line(write_task, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "holds no task" in failure_of(tmp_path, url)
        assert f"no aenv server answers at {url}" in failure_of(write_task(), url)


def test_the_entry_point_does_not_import_the_sdk():
    code = "import sys, aenv_tasks.plugin as p; p.aenv_commands(); print('e2b' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
