"""`aenv auth --authority`, and the files of authorities that `aenv env` names. Nothing connects."""

import os
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from aenv_core.cli import main
from aenv_core.cli.access import find_server
from aenv_core.network import certificates
from aenv_core.server.authority import ServerAuthority

URL = "https://saved.invalid:8000"
OURS, OFFICE = (ServerAuthority(seed, ["saved.invalid"]).certificate() for seed in (b"1", b"2"))
REPLACING = "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AENV_", "E2B_", "NODE_EXTRA_", *REPLACING)):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("AENV_HOME_PATH", str(tmp_path / "home"))
    monkeypatch.setenv("AENV_CONFIG_PATH", os.devnull)


@pytest.fixture
def auth(tmp_path):
    def auth(content=OURS, url=URL):
        (path := tmp_path / "given.pem").write_bytes(content)
        return CliRunner().invoke(main, ["auth", "--url", url, "--authority", path], input="key\n")

    return auth


def exports():
    result = CliRunner().invoke(main, ["env"])
    assert result.exit_code == 0, result.output
    return dict(shlex.split(line)[1].split("=", 1) for line in result.stdout.splitlines())


def test_the_bundles_keep_the_systems_authorities_and_all_can_read_them(auth):
    assert auth().exit_code == 0
    umask = os.umask(0o077)
    try:
        found = exports()
    finally:
        os.umask(umask)
    system = certificates.join([certificates.host_bundle(Path("/"))])
    assert system
    for path in (Path(found[name]) for name in REPLACING):
        assert path.read_bytes() == system + OURS
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o644, 0o755)
    assert Path(found["NODE_EXTRA_CA_CERTS"]).read_bytes() == OURS
    assert found["E2B_API_URL"] == found["E2B_SANDBOX_URL"] == found["E2B_VOLUME_API_URL"] == URL


@pytest.mark.parametrize("name", [*REPLACING, "NODE_EXTRA_CA_CERTS"])
def test_a_variables_own_authorities_stay_and_a_repeat_changes_nothing(
    auth, tmp_path, monkeypatch, name
):
    auth()
    (tmp_path / "office.pem").write_bytes(OFFICE)
    monkeypatch.setenv(name, str(tmp_path / "office.pem"))
    found = exports()
    assert Path(found[name]).read_bytes() == OFFICE + OURS
    for each, value in found.items():
        monkeypatch.setenv(each, value)
    assert exports() == found


def test_an_authority_is_trusted_only_for_its_server(auth):
    auth()
    assert find_server(URL.upper(), "key").authority == OURS.decode()
    for other in "https://saved.invalid", "https://other.invalid:8000":
        assert find_server(other, "key").authority is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_saved_on_windows(auth, encoding):
    assert auth(OURS.decode().replace("\n", "\r\n").encode(encoding)).exit_code == 0
    assert find_server().authority == OURS.decode()


@pytest.mark.parametrize(
    ("content", "url", "words"),
    [
        (b"", URL, "holds no certificate"),
        (OURS[:100] + OURS[170:], URL, "damaged"),
        (OURS, "http://saved.invalid", "https://"),
    ],
    ids=["empty", "damaged", "plain"],
)
def test_a_mistake_saves_nothing(auth, tmp_path, content, url, words):
    result = auth(content, url)
    assert result.exit_code
    assert words in result.stderr
    assert not (tmp_path / "config").exists()


def test_a_home_without_an_authority_says_how_to_get_one():
    assert "set tls.names" in CliRunner().invoke(main, ["authority"]).stderr
