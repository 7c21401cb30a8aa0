"""HTTPS with a wildcard certificate: from the server itself, and from nginx as the docs have it."""

import os
import re
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import ConnectionClosedError
from websockets.sync.client import connect

from aenv_client.errors import AenvError
from tests.support.cli import aenv, error_of, failure, run
from tests.support.client import NO_POOL, WEB_PORT, succeeded
from tests.support.envd import wait_until
from tests.support.python_client import KINDS, opened
from tests.support.tls import TlsServer

ROOT = Path(__file__).parents[2]
DOMAIN = "aenv.test"


def openssl(folder, line):
    subprocess.run(["openssl", *line.split()], cwd=folder, check=True, capture_output=True)


class Authority:
    _NEW = "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -config /dev/null"

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "ca.pem"
        powers = "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign"
        openssl(folder, f"{self._NEW} -subj /CN=authority {powers} -keyout ca.key -out ca.pem")
        self.trust = ssl.create_default_context(cafile=self.path)

    def issue(self, name):
        """Gives the paths of the certificate and of its key."""
        names = f"-subj /CN={name} -addext subjectAltName=DNS:{DOMAIN},DNS:*.{DOMAIN},DNS:localhost"
        files = f"-CA ca.pem -CAkey ca.key -keyout {name}.key -out {name}.pem"
        openssl(self.folder, f"{self._NEW} {names} {files}")
        return self.folder / f"{name}.pem", self.folder / f"{name}.key"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def secure(authority):
    certificate, key = authority.issue("first")
    settings = {
        "AENV_BACKENDS__VMM": "container",
        "AENV_SANDBOX_PROXY_DOMAINS": DOMAIN + ":{port}",
        "AENV_TLS__CERTIFICATE": str(certificate),
        "AENV_TLS__KEY": str(key),
    }
    with TlsServer(NO_POOL | settings) as server:
        server.url = f"https://localhost:{server.port}"
        yield server
        assert "Traceback" not in server.log(), server.log()


def run_episode(server, port, authority, folder):
    """With a hosts file of its own, and no resolver behind it."""
    hosts, lookups, context = folder / "hosts", folder / "nsswitch.conf", folder / "context"
    hosts.write_text(f"127.0.0.1 {DOMAIN}\n")
    lookups.write_text("hosts: files\n")
    context.mkdir()
    script = (
        'mount --bind "$1" /etc/hosts && mount --bind "$2" /etc/nsswitch.conf && '
        'exec "$0" -m tests.e2e.tls_episode "$1" "$3"'
    )
    env = {
        "PATH": os.environ["PATH"],
        "E2B_API_URL": f"https://{DOMAIN}:{port}",
        "E2B_API_KEY": server.api_key,
        "SSL_CERT_FILE": str(authority.path),
    }
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable, hosts, lookups, context]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr + server.log()


def served_name(server, authority):
    with (
        socket.create_connection(("127.0.0.1", server.port), timeout=60) as plain,
        authority.trust.wrap_socket(plain, server_hostname=f"1-a.{DOMAIN}") as connection,
    ):
        return connection.getpeercert()["subject"][0][0][1]


def test_an_episode_through_the_sdk(secure, authority, tmp_path):
    run_episode(secure, secure.port, authority, tmp_path)


def test_the_client_commands_and_a_websocket_that_its_sandbox_leaves(secure, authority):
    env = secure.env | {"SSL_CERT_FILE": str(authority.path)}
    sandbox = aenv("start", "-d", "base", env=env).strip()
    aenv("upload", sandbox, ROOT / "tests/support/guest_web.py", "/tmp/", env=env)
    web = f"python3 /tmp/guest_web.py 0.0.0.0 {WEB_PORT}"
    script = f"cat; read -r < <(exec {web} < /dev/null 2> /dev/null)"
    assert aenv("exec", sandbox, "bash", "-c", script, env=env, input="typed") == "typed"

    route = {"E2b-Sandbox-Id": sandbox, "E2b-Sandbox-Port": str(WEB_PORT)}
    url = f"wss://localhost:{secure.port}/ws"
    with connect(url, ssl=authority.trust, additional_headers=route, proxy=None) as websocket:
        assert websocket.recv(60) == "hello"
        aenv("delete", sandbox, env=env)
        with pytest.raises(ConnectionClosedError):
            websocket.recv(60)

    assert "SSL_CERT_FILE" in failure("list", env=secure.env)
    uncovered = env | {"E2B_API_URL": f"https://127.0.0.1:{secure.port}"}
    assert "not valid for '127.0.0.1'" in failure("list", env=uncovered)


@pytest.mark.parametrize("kind", KINDS)
def test_the_python_client_checks_the_certificate(secure, authority, kind, monkeypatch):
    place = secure.env["E2B_API_URL"], secure.api_key
    with opened(kind, *place) as client, pytest.raises(AenvError, match="SSL_CERT_FILE"):
        client.sandboxes()
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    with opened(kind, *place) as client:
        assert client.sandboxes(labels={"no": "such"}) == []


def test_a_renewed_certificate_needs_no_restart(secure, authority):
    certificate, key = authority.issue("second")
    headers = {"x-api-key": secure.api_key}
    with httpx.Client(base_url=secure.url, verify=authority.trust, headers=headers) as earlier:
        succeeded(earlier.get("/nodes"))

        certificate.replace(secure.settings["AENV_TLS__CERTIFICATE"])
        assert served_name(secure, authority) == "first"
        assert "The earlier certificate stays in use" in secure.log()
        Path(secure.settings["AENV_TLS__KEY"]).write_bytes(key.read_bytes())
        assert served_name(secure, authority) == "second"

        succeeded(earlier.get("/nodes"))


@pytest.mark.parametrize(
    ("making", "complaint"),
    [
        ("pkey -in good.key -aes256 -passout pass:secret", "tls.key is encrypted"),
        ("pkey -in ca.key", "the key is not the certificate's"),
        ("pkey -in good.key -outform DER", "one of them is not PEM"),
    ],
    ids=["encrypted", "another's", "not PEM"],
)
def test_a_bad_key_stops_the_start(authority, tmp_path, making, complaint):
    certificate, _ = authority.issue("good")
    openssl(authority.folder, f"{making} -out bad.key")
    settings = {
        "AENV_CONFIG_PATH": os.devnull,
        "AENV_HOME_PATH": str(tmp_path / "home"),
        "AENV_LISTEN": "127.0.0.1:0",
        "AENV_BACKENDS__VMM": "container",
        "AENV_TLS__CERTIFICATE": str(certificate),
        "AENV_TLS__KEY": str(authority.folder / "bad.key"),
    }
    assert complaint in error_of(run("serve", env=settings))


@contextmanager
def nginx(folder, port, replacements):
    (site,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/tls.md").read_text(), re.DOTALL)
    for documented, actual in replacements.items():
        assert documented in site
        site = site.replace(documented, str(actual))
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    own = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    main = "daemon off; master_process off; pid nginx.pid; events {}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {own} {site} }}")

    def listens():
        assert process.poll() is None, "nginx did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = ["/usr/sbin/nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]
    with subprocess.Popen(command) as process:
        try:
            wait_until(listens)
            yield
        finally:
            process.terminate()


@pytest.fixture
def front_port():
    """Reserved as a `Server`'s is."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


def test_an_episode_behind_nginx(make_server, authority, front_port, tmp_path):
    plain = make_server(NO_POOL | {"AENV_SANDBOX_PROXY_DOMAINS": f"{DOMAIN}:{front_port}"})
    certificate, key = authority.issue("front")
    replacements = {
        "127.0.0.1:8000": f"127.0.0.1:{plain.port}",
        "listen 443": f"listen 127.0.0.1:{front_port}",
        "aenv.example.com": DOMAIN,
        "/etc/aenv/fullchain.pem": certificate,
        "/etc/aenv/key.pem": key,
    }
    with nginx(tmp_path, front_port, replacements):
        run_episode(plain, front_port, authority, tmp_path)
