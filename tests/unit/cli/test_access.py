"""Which server the commands choose, and the credentials file. Nothing here connects."""

import os
import subprocess

import pytest
from click.testing import CliRunner

from aenv_core.cli import main
from aenv_core.cli.access import find_server
from aenv_core.model.errors import SetupError
from tests.support.server import AENV

SAVED = "https://saved.invalid"
OTHER = "https://other.invalid"
CLEAN = f'url = "{SAVED}"\napi_key = "saved"\n'


@pytest.fixture
def credentials(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AENV_", "E2B_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AENV_HOME_PATH", str(tmp_path / "home"))
    monkeypatch.setenv("AENV_CONFIG_PATH", os.devnull)
    path = tmp_path / ".config/aenv/credentials"
    path.parent.mkdir(parents=True)
    path.write_text(CLEAN)
    return path


@pytest.fixture
def found(credentials, monkeypatch):
    def found(url="", key=""):
        monkeypatch.setenv("E2B_API_URL", url)
        monkeypatch.setenv("E2B_API_KEY", key)
        server = find_server()
        return server.url, server.key

    return found


def test_the_variables_come_before_saved_credentials(found, credentials):
    assert found() == found(url=f"{SAVED}:443/") == found(key="saved") == (SAVED, "saved")
    credentials.write_text("damaged")
    assert found(f"{OTHER}/", "given\r\n") == (OTHER, "given")


@pytest.mark.parametrize("url", [OTHER, "http://saved.invalid", f"{SAVED}:8", f"{SAVED}/other"])
def test_the_saved_key_goes_to_no_other_server(found, url):
    with pytest.raises(SetupError, match="no key is known"):
        found(url=url)


def test_a_key_without_its_url_does_not_leave_this_machine(found, credentials):
    with pytest.raises(SetupError, match="set E2B_API_URL to the server that it is for"):
        found(key="for-the-cloud")
    credentials.write_text(CLEAN.replace(SAVED, "http://localhost:9"))
    assert found(key="given") == ("http://localhost:9", "given")


@pytest.mark.parametrize(
    "url",
    ["127.0.0.1:8000", "ftp://host", "http://", "http://host:port", "http://a b", "http://a?b"],
)
def test_a_malformed_url_is_refused(found, url):
    with pytest.raises(SetupError, match="E2B_API_URL must look like"):
        found(url, "given")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_credentials_as_people_save_them(found, credentials, encoding, newline):
    credentials.write_text(f"\n{CLEAN.strip()}", encoding=encoding, newline=newline)
    assert found() == (SAVED, "saved")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no line url"),
        (f'url = "{SAVED}"\napi_key = hush', "line 2|end of document"),
        (f'url = "{SAVED}"\napi_key = "hush\\r\\nX: y"', "one word"),
        ('url = "http://me:hush@host"\napi_key = "k"', "no user or password"),
        (f'{CLEAN}token = "hush"', "unknown key 'token'"),
    ],
)
def test_damaged_credentials_are_named_but_not_quoted(found, credentials, text, words):
    credentials.write_text(text)
    with pytest.raises(SetupError, match=words) as raised:
        found()
    assert str(credentials) in str(raised.value)
    assert "hush" not in str(raised.value)


def test_any_key_survives_auth_and_env(credentials):
    key = "a'b\"c\\d$(false)`false`;#"
    assert CliRunner().invoke(main, ["auth"], input=f"\n{key}\n").output == "Credentials saved.\n"
    assert credentials.stat().st_mode & 0o777 == 0o600
    assert CliRunner().invoke(main, ["auth", "--url", OTHER], input="\n").exit_code == 1
    script = 'eval "$1"; printenv E2B_API_URL E2B_SANDBOX_URL E2B_API_KEY'
    exports = CliRunner().invoke(main, ["env"]).stdout
    printed = subprocess.check_output(["sh", "-c", script, "sh", exports], text=True)
    assert printed.split() == ["http://localhost:8000", "http://localhost:8000", key]


def test_auth_says_that_its_input_is_closed(credentials):
    result = subprocess.run(["sh", "-c", '"$0" auth <&-', AENV], capture_output=True, text=True)
    assert (result.returncode, "standard input is closed" in result.stderr) == (2, True)
