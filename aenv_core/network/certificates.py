"""Files of certificate authorities: the host's, and those to trust besides the public ones."""

import codecs
import contextlib
import re
import ssl
from collections.abc import Iterable
from pathlib import Path

from aenv_core.model.errors import SetupError

_LOCAL_PATTERNS = (
    "usr/local/share/ca-certificates/**/*.crt",
    "etc/pki/ca-trust/source/anchors/*",
    "etc/ca-certificates/trust-source/anchors/*",
)
_BUNDLES = (
    "etc/ssl/certs/ca-certificates.crt",
    "etc/pki/tls/certs/ca-bundle.crt",
    "etc/ssl/ca-bundle.pem",
    "etc/ssl/cert.pem",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[\w+/=\s]+-----END CERTIFICATE-----")


def read_required(path: Path) -> bytes:
    try:
        return read_certificates(path)
    except (OSError, ValueError) as error:
        raise SetupError(
            f"network.extra_ca_certificates: cannot use {path} ({error}): name a PEM file"
        ) from None


def added_locally(root: Path) -> dict[Path, bytes]:
    found = {}
    for pattern in _LOCAL_PATTERNS:
        for path in sorted(root.glob(pattern)):
            # The host's own tools also skip files that are not certificates.
            with contextlib.suppress(OSError, ValueError):
                found[path] = read_certificates(path)
    return found


def host_bundle(root: Path) -> bytes:
    for name in _BUNDLES:
        with contextlib.suppress(OSError):
            return (root / name).read_bytes()
    return b""


def join(files: Iterable[bytes]) -> bytes:
    """The files' certificates, each once. A private key in the same file is left out."""
    blocks = (block for text in files for block in _CERTIFICATE.findall(text))
    return b"".join(dict.fromkeys(block.replace(b"\r", b"") + b"\n" for block in blocks))


def read_certificates(path: Path) -> bytes:
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's `>` writes
        content = content.decode("utf-16", errors="replace").encode()
    pem = join([content])
    if not pem:
        raise ValueError("it holds no certificate")
    # One damaged certificate would make clients refuse the whole bundle.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except ssl.SSLError:
        raise ValueError("a certificate in it is damaged") from None
    return pem
