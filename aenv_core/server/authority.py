"""The certificate authority that `tls.names` asks for.

No private key is ever written. The authority's key follows from a secret and from the names, so
every worker and gateway that has both makes the same authority.
"""

import hmac
import ipaddress
import os
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from aenv_core.settings.cluster import LOOPBACK_NAMES
from aenv_core.settings.schema import Settings
from aenv_core.settings.values import domain_host

CERTIFICATE_LIFE = timedelta(days=30)

_CLOCK_SKEW = timedelta(days=2)
_AUTHORITY_TIMES = datetime(2020, 1, 1, tzinfo=UTC), datetime(2099, 12, 31, tzinfo=UTC)
_ONLY_CERTIFICATES = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
_ONLY_SERVERS = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])


def _subject(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _covering(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _permitting(name: str) -> x509.GeneralName:
    """A permitted DNS name also permits all names below it."""
    try:
        return x509.IPAddress(ipaddress.ip_network(name))
    except ValueError:
        return x509.DNSName(name)


def covered_names(settings: Settings) -> set[str]:
    names = {*LOOPBACK_NAMES, *settings.tls.names}
    for domain in settings.sandbox_proxy_domains:
        host = domain_host(domain)
        names |= {host} if "@" in domain else {host, f"*.{host}"}
    return names


def cluster_authority(settings: Settings) -> "ServerAuthority":
    assert settings.cluster.secret
    secret = os.fsencode(settings.cluster.secret.get_secret_value())
    return ServerAuthority(secret, covered_names(settings))


class ServerAuthority:
    def __init__(self, secret: bytes, names: Iterable[str]) -> None:
        self._names = sorted(names)
        # Other names give another key and subject. Otherwise a client that trusts both the old
        # authority and the new could apply the old one's limits.
        digest = hmac.digest(secret, " ".join(["https", *self._names]).encode(), "sha256")
        self._key = ec.derive_private_key(int.from_bytes(digest[:31]) + 1, ec.SECP256R1())
        self._id = x509.SubjectKeyIdentifier.from_public_key(self._key.public_key())
        self._subject = _subject(f"aenv server authority {self._id.digest[:4].hex()}")

    def certificate(self) -> bytes:
        """In PEM, and the same bytes every time. Clients accept it only for the server's names."""
        # The loopback names are of both kinds. A kind without a permitted name would be unlimited.
        permitted = [_permitting(name) for name in self._names if not name.startswith("*.")]
        builder = x509.CertificateBuilder(
            self._subject, self._subject, self._key.public_key(), 1, *_AUTHORITY_TIMES
        )
        for extension, is_critical in (
            (x509.BasicConstraints(ca=True, path_length=0), True),
            (x509.NameConstraints(permitted, None), True),
            (_ONLY_CERTIFICATES, True),
            (_ONLY_SERVERS, False),
            (self._id, False),
        ):
            builder = builder.add_extension(extension, is_critical)
        signed = builder.sign(self._key, SHA256(), ecdsa_deterministic=True)
        return signed.public_bytes(Encoding.PEM)

    def issue_into(self, context: ssl.SSLContext, now: datetime) -> None:
        """Give `context` a new key, and a certificate for all the names."""
        key = ec.generate_private_key(ec.SECP256R1())
        times = now - _CLOCK_SKEW, now + CERTIFICATE_LIFE
        builder = x509.CertificateBuilder(
            self._subject,
            _subject("aenv server"),
            key.public_key(),
            x509.random_serial_number(),
            *times,
        )
        for extension in (
            x509.SubjectAlternativeName(map(_covering, self._names)),
            _ONLY_SERVERS,
            x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(self._id),
        ):
            builder = builder.add_extension(extension, critical=False)
        identity = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        identity += builder.sign(self._key, SHA256()).public_bytes(Encoding.PEM)
        with open(os.memfd_create("aenv-identity"), "wb", buffering=0) as file:
            file.write(identity)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
