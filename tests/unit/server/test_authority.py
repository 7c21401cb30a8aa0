"""The server's own authority, judged by OpenSSL in handshakes that use no socket."""

import ssl
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from pydantic import ValidationError

from aenv_core.server.authority import ServerAuthority
from aenv_core.server.listener import client_url
from aenv_core.server.tls import gateway_context, node_context, renewing_context
from aenv_core.settings.cluster import TlsSettings
from aenv_core.settings.schema import Settings

NAMES = {
    "tls": {"names": ["Aenv.Test.", "10.0.0.5", "[fd00:0::5]"]},
    "sandbox_proxy_domains": ["ports.test:8000", "aenv:port@10.0.0.6:8000"],
}
CLUSTER = {"catalog_url": "postgresql://catalog.invalid/aenv", "secret": "s" * 32}


def handshake(server, authority, name):
    """Gives the certificate that the server showed."""
    trust = ssl.create_default_context(cadata=authority.decode())
    trust.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = trust.wrap_bio(down, up, server_hostname=name)
    for side in (client, server.wrap_bio(up, down, server_side=True)) * 2:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return x509.load_der_x509_certificate(client.getpeercert(binary_form=True))


def started(home, **settings):
    return node_context(Settings(**settings), home), (home / "authority.pem").read_bytes()


def test_the_certificate_covers_the_names_the_proxy_domains_and_loopback(tmp_path):
    context, authority = started(tmp_path, **NAMES)
    ports = "ports.test", "80-abc.ports.test", "10.0.0.6"
    for name in "aenv.test", "10.0.0.5", "fd00::5", *ports, "localhost", "127.0.0.1", "::1":
        handshake(context, authority, name)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(context, authority, "other.test")


@pytest.mark.parametrize("name", ["other.test", "notaenv.test", "10.0.0.6", "fd00::6"])
def test_clients_refuse_what_the_authority_signs_for_another_name(name):
    authority = ServerAuthority(b"secret", ["aenv.test", "127.0.0.1"])
    certificate = authority.certificate()
    authority._names = [name]
    with pytest.raises(ssl.SSLCertVerificationError, match="permitted subtree violation"):
        handshake(renewing_context(authority), certificate, name)


def test_the_authority_lasts_as_long_as_its_secret_and_no_key_is_written(tmp_path):
    _, first = started(tmp_path, **NAMES)
    context, second = started(tmp_path, **NAMES)
    assert first == second
    handshake(context, first, "aenv.test")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    assert not [path for path in files if b"PRIVATE" in path.read_bytes()]

    (tmp_path / "secrets/tls-secret").unlink()
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(started(tmp_path, **NAMES)[0], first, "aenv.test")
    assert node_context(Settings(), tmp_path) is None
    assert not (tmp_path / "authority.pem").exists()


def test_a_client_may_trust_the_authorities_from_before_and_after_a_change_of_names(tmp_path):
    _, old = started(tmp_path, tls={"names": ["old.test"]})
    context, new = started(tmp_path, tls={"names": ["new.test"]})
    for bundle in old + new, new + old:
        handshake(context, bundle, "new.test")


def test_a_clusters_nodes_and_gateways_share_one_authority(tmp_path):
    _, authority = started(tmp_path, **NAMES, cluster=CLUSTER)
    handshake(gateway_context(Settings(**NAMES, cluster=CLUSTER)), authority, "aenv.test")
    other = gateway_context(Settings(**NAMES, cluster=CLUSTER | {"secret": "t" * 32}))
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake(other, authority, "aenv.test")


@pytest.mark.parametrize("name", ["localhost", "127.0.0.1"], ids=["with SNI", "without"])
@pytest.mark.parametrize("days", [-400, -16, 400])
def test_a_certificate_is_renewed_when_it_is_old_or_the_clock_was_wrong(name, days):
    authority = ServerAuthority(b"secret", ["localhost", "127.0.0.1"])
    now = datetime.now(UTC) + timedelta(days)
    context = renewing_context(authority, lambda: now)
    now = datetime.now(UTC)
    renewed = handshake(context, authority.certificate(), name)
    assert renewed.not_valid_after_utc > now + timedelta(29)
    assert handshake(context, authority.certificate(), name) == renewed


@pytest.mark.parametrize(
    "name", ["", "a.test:8000", "https://a.test", "*.a.test", "0.0.0.0", "10.0.0.256", "é.test"]
)
def test_a_bad_name_is_refused(name):
    with pytest.raises(ValidationError, match="write a name or an address"):
        TlsSettings(names=[name])


def test_settings_that_cannot_work_together_are_refused():
    with pytest.raises(ValidationError, match="either names, or certificate and key"):
        TlsSettings(names=["a.test"], certificate="/a", key="/b")
    with pytest.raises(ValidationError, match=r"such as aenv\.localhost:8000"):
        Settings(tls={"names": ["a.test"]}, sandbox_proxy_domains=["localhost:8000"])


@pytest.mark.parametrize(
    ("listener", "called"),
    [("0.0.0.0", "127.0.0.1"), ("::", "[::1]"), ("10.0.0.5", "10.0.0.5"), ("10.0.0.6", "a.test")],
)
def test_local_commands_call_a_name_that_the_certificate_covers(listener, called):
    tls = TlsSettings(names=["a.test", "10.0.0.5"])
    assert client_url(listener, 8000, tls) == f"https://{called}:8000"
