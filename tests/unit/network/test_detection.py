"""What is found in the host's configuration, read from a made-up root with a made-up DNS."""

import socket
import subprocess
from pathlib import Path

import pytest
from pydantic import ValidationError

from aenv_core.model.errors import SetupError
from aenv_core.network import mirrors
from aenv_core.network.access import find_access
from aenv_core.settings.network import NetworkSettings

DNS = {
    "pypi.org": "10.0.0.1",
    "apt.test": "10.0.0.2",
    "pip.test": "10.0.0.3",
    "npm.test": "10.0.0.4",
    "conda.test": "10.0.0.5",
    "uv.test": "10.0.0.6",
    "other.test": "10.0.0.7",
    "public.test": "11.0.0.1",
    "link-local.test": "169.254.9.9",
    "loopback.test": "127.0.0.1",
}


@pytest.fixture
def detect(tmp_path, monkeypatch):
    def getaddrinfo(name, *_):
        if name not in DNS:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (DNS[name], 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setenv("HOME", "/root")
    for name in mirrors._VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def detect(files, **settings):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return find_access(NetworkSettings(**settings), tmp_path)

    return detect


def make_authority(name: str) -> tuple[str, str]:
    command = "openssl req -x509 -newkey ed25519 -nodes -keyout - -subj".split()  # noqa: SIM905
    text = subprocess.run([*command, f"/CN={name}"], capture_output=True, text=True).stdout
    start = text.index("-----BEGIN CERTIFICATE")
    return text[:start], text[start:]


def test_only_private_mirrors_are_allowed_and_only_on_their_ports(detect, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", "https://uv.test/simple")
    access = detect(
        {
            "etc/apt/sources.list": "deb http://apt.test:3142/debian x main\n"
            "# deb http://other.test/debian x main\n"
            "deb http://public.test/ x\ndeb http://link-local.test/ x\n"
            "deb http://loopback.test/ x\n"
            "deb http://unknown.test/ x\ndeb http://other.test:99999/ x\ndeb http://[/ x",
            "etc/pip.conf": "[global]\r\nindex-url = https://me:hunter2@pip.test/simple\r\n"
            "proxy = http://other.test:3128\r\n",
            "root/.npmrc": "registry=http://npm.test:4873/\nhttps-proxy=http://other.test:3128",
            "root/.condarc": "channels:\n  - https://conda.test/forge\n"
            "proxy_servers:\n  http: http://other.test:3128\n",
        }
    )
    assert [f"{address}:{port}" for address, port in access.mirrors] == [
        "10.0.0.1:443",
        "10.0.0.2:3142",
        "10.0.0.3:443",
        "10.0.0.4:4873",
        "10.0.0.5:443",
        "10.0.0.6:443",
    ]
    report = "\n".join(finding.message for finding in access.findings)
    assert "10.0.0.3:443, the package mirror for pip.test" in report
    assert "hunter2" not in report


def test_a_loopback_stub_gives_way_to_the_servers_behind_it(detect):
    behind = "# comment\nnameserver fd00::1\nnameserver 10.0.0.53\nsearch corp.test\n"
    files = {
        "etc/resolv.conf": "nameserver 127.0.0.53\n",
        "run/systemd/resolve/resolv.conf": behind,
    }
    assert detect(files).guest_setup.resolv_conf == b"nameserver 10.0.0.53\nsearch corp.test\n"


def test_having_no_usable_resolver_is_a_warning(detect):
    [warning] = [
        finding
        for finding in detect({"etc/resolv.conf": "nameserver 127.0.0.1\n"}).findings
        if finding.level == "warning"
    ]
    assert "network.dns_servers" in warning.cure


def test_without_detection_nothing_private_is_opened(detect):
    files = {
        "etc/resolv.conf": "nameserver 10.0.0.53\nnameserver 11.0.0.53\n",
        "usr/local/share/ca-certificates/corp.crt": make_authority("corp")[1],
    }
    access = detect(files, detect=False)
    assert (list(map(str, access.resolvers)), access.mirrors) == (["11.0.0.53"], [])
    assert access.guest_setup.extra_certificates == access.guest_setup.ca_bundle == b""


def test_certificates_come_once_each_and_without_their_keys(detect, tmp_path):
    (_, public), (_, local), (key, named) = map(make_authority, ("public", "local", "named"))
    files = {
        "etc/ssl/certs/ca-certificates.crt": public + local,
        "usr/local/share/ca-certificates/corp/local.crt": local,
        "usr/local/share/ca-certificates/junk.crt": "junk",
        "named.pem": (key + named).replace("\n", "\r\n"),
    }
    setup = detect(files, extra_ca_certificates=[tmp_path / "named.pem"]).guest_setup
    assert setup.extra_certificates.decode() == named + local
    assert setup.ca_bundle.decode() == public + local + named


@pytest.mark.parametrize(
    "text", [None, "junk", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"]
)
def test_an_unusable_certificate_file_is_named(detect, tmp_path: Path, text):
    with pytest.raises(SetupError, match=r"extra_ca_certificates.*bad\.pem"):
        detect({"bad.pem": text} if text else {}, extra_ca_certificates=[tmp_path / "bad.pem"])


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_private_ranges": ["10.0.0.0/8 } accept"]},
        {"allowed_private_ranges": ["fd00::/8"]},
        {"dns_servers": ["127.0.0.53"]},
        {"address_pools": ["10.0.0.0/24"]},
        {"address_pools": []},
    ],
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        NetworkSettings(**settings)
