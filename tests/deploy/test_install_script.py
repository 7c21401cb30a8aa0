"""The install script, on a fresh Debian root with a booted systemd."""

import secrets
import textwrap

import pytest
from websockets.sync.client import connect

from tests.deploy.containers import BootedHost, bind
from tests.deploy.episode import Episode, sdk_options
from tests.deploy.images import ZIG_CACHE, copy_checkout, lend_base_image
from tests.support.s3 import ACCESS_KEY, SECRET_KEY

pytestmark = pytest.mark.timeout(3600)

INSTALL, UNINSTALL = "/source/deploy/systemd/install", "/source/deploy/systemd/uninstall"
STATE = "readlink /opt/aenv/current; systemctl show --value --property MainPID aenv"
SANDBOX_GROUPS = "find /sys/fs/cgroup -maxdepth 2 -name 'aenv-????????'"

# The worst failure: the catalog has been migrated, so that the release before refuses it.
_FAIL_AFTER_MIGRATING = """
def run_service(settings, host, *_):
    import sqlite3
    with sqlite3.connect(host.home / "catalog.db") as catalog:
        catalog.execute("UPDATE alembic_version SET version_num = 'of the future'")
    raise SetupError("this release is broken")
"""
_WEBSOCKET_SERVER = """
import base64, hashlib, re, socket
connection = socket.create_server(("", 7001)).accept()[0]
key = re.search(rb"(?i)sec-websocket-key: (\\S+)", connection.recv(4096))[1]
accept = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
connection.sendall(b"HTTP/1.1 101 OK\\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\n"
                   b"Sec-WebSocket-Accept: " + accept + b"\\r\\n\\r\\n")
while connection.recv(4096):
    connection.sendall(b"\\x81\\x04here")
"""


@pytest.fixture
def host(site, debian, folder):
    ZIG_CACHE.mkdir(parents=True, exist_ok=True)
    host = BootedHost(site, debian, folder, [bind(ZIG_CACHE, "/root/.cache/zig")])
    copy_checkout(host.root / "source")
    lend_base_image(host.root / "var/cache/aenv")
    try:
        host.start()
        host.wait_for("systemctl", "is-active", "multi-user.target")
        yield host
        print(host.execute("journalctl", "--no-pager", "--lines=80").stdout)
    finally:
        host.kill()


def test_install_repeat_upgrade_join_a_cluster_and_uninstall(site, host):
    """One story, since each release takes long to build."""
    config, service = host.root / "etc/aenv/config.toml", "source/aenv_core/server/service.py"
    refused = host.execute(INSTALL, "gateway")
    assert (refused.returncode, "needs /etc/aenv/gateway.toml" in refused.stdout) == (1, True)

    host.shell(INSTALL)
    host.shell("systemctl is-enabled aenv; aenv doctor")
    config.write_text('listen = "0.0.0.0:8000"\n')
    host.shell("systemctl restart aenv")
    installed = host.shell(STATE)
    host.shell(INSTALL)
    assert host.shell(STATE) == installed
    options = sdk_options(host.url, host.shell("cat /var/lib/aenv/secrets/api-key"))
    episode = Episode(site, options)

    source = (host.root / service).read_text() + "# A new release.\n"
    (host.root / service).write_text(source)
    host.shell(INSTALL)
    upgraded = host.shell(STATE)
    assert upgraded.split()[0] != installed.split()[0]
    episode.check(options)

    config.write_text('listn = "0.0.0.0:8000"\n')
    refused = host.execute(INSTALL)
    assert (refused.returncode, "did you mean listen?" in refused.stdout) == (1, True)
    assert host.shell(STATE) == upgraded
    config.write_text('listen = "0.0.0.0:8000"\n')

    (host.root / service).write_text(source + _FAIL_AFTER_MIGRATING)
    failed = host.execute(INSTALL)
    assert failed.returncode == 1
    assert "this release is broken" in failed.stdout
    assert "the one before runs again" in failed.stdout, failed.stdout
    assert host.shell(STATE).split()[0] == upgraded.split()[0]
    episode.check(options)
    (host.root / service).write_text(source)

    _join_a_cluster(site, host)

    host.shell(UNINSTALL)
    assert not host.shell(f"{SANDBOX_GROUPS}; nft list tables; grep -l aenv /proc/1/mounts || :")
    assert not host.shell("grep -ls '/opt/aen[v]/' /proc/[0-9]*/maps || :")
    assert not host.shell("ls /opt /usr/local/bin /etc/systemd/system | grep aenv || :")
    host.shell("test -s /var/lib/aenv/node.json -a -s /etc/aenv/config.toml")
    host.shell(f"{UNINSTALL} --purge; {UNINSTALL} --purge")
    assert not host.shell("ls /etc /var/lib /var/cache | grep aenv || :")
    assert "aenv" not in (host.root / "etc/passwd").read_text()


def _join_a_cluster(site, host):
    """With the static hosts' examples filled in, as a node and a gateway on the one host."""
    api_key = f"e2b_{secrets.token_hex(20)}"
    blanks = {
        'api_key = ""': f'api_key = "{api_key}"',
        'secret = ""': f'secret = "{secrets.token_hex(32)}"',
        "postgresql://aenv:PASSWORD@postgres.example.com/aenv?sslmode=require": (
            site.postgres.make_database()
        ),
        "https://s3.example.com": site.s3.url,
        'bucket = "aenv"': f'bucket = "{site.s3.make_bucket()}"',
    }
    host.shell("systemctl stop aenv; aenv teardown --yes")
    for example, name in (("node", "config"), ("gateway", "gateway")):
        text = (host.root / f"source/deploy/static/{example}.toml").read_text()
        for blank, value in blanks.items():
            text = text.replace(blank, value)
        (host.root / f"etc/aenv/{name}.toml").write_text(text)
    (host.root / "root/.aws").mkdir()
    login = f"""\
        [default]
        aws_access_key_id = {ACCESS_KEY}
        aws_secret_access_key = {SECRET_KEY}
    """
    (host.root / "root/.aws/credentials").write_text(textwrap.dedent(login))

    host.shell("mv /var/lib/aenv /var/lib/single")
    host.shell(f"{INSTALL} gateway")
    options = sdk_options(host.url, api_key)
    sandbox = Episode(site, options).check(options)
    sandbox.files.write("echo.py", _WEBSOCKET_SERVER)
    sandbox.commands.run("python3 echo.py", background=True, timeout=0).disconnect()
    sandbox.commands.run("until ss -ltn | grep -q :7001; do sleep 0.1; done")
    target = {"e2b-sandbox-id": sandbox.sandbox_id, "e2b-sandbox-port": "7001"}
    url = host.url.replace("http", "ws")
    with connect(url, additional_headers=target, ping_interval=None, close_timeout=0) as socket:
        host.shell("systemctl restart aenv-gateway aenv")
        socket.send("there?")
        assert socket.recv(60) == "here"


def test_the_servers_that_scripts_test_installs_stay_stopped(host):
    host.shell(
        "cd /source; source scripts/common.sh; install_packages iproute2; install_test_servers"
    )
    host.shell("which nginx docker-registry /usr/lib/postgresql/*/bin/initdb")
    assert not host.shell("ss --no-header --listening --tcp")
    host.kill()
    host.start()
    host.wait_for("systemctl", "is-active", "multi-user.target")
    assert not host.shell("ss --no-header --listening --tcp")
