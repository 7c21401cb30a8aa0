"""The server's certificate: from files that may change, or from its own authority."""

import logging
import os
import ssl
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

from aenv_core.durable import write_file
from aenv_core.model.errors import SetupError
from aenv_core.server.authority import (
    CERTIFICATE_LIFE,
    ServerAuthority,
    cluster_authority,
    covered_names,
)
from aenv_core.server.credentials import ensure_tls_secret
from aenv_core.server.lock import AUTHORITY_FILE
from aenv_core.settings.cluster import TlsSettings
from aenv_core.settings.schema import Settings

logger = logging.getLogger(__name__)


def _no_password() -> NoReturn:
    raise SetupError("tls.key is encrypted: remove its password with `openssl pkey`")


def _cause(error: OSError) -> str | None:
    if not isinstance(error, ssl.SSLError):
        return error.strerror
    if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return "the key is not the certificate's"
    return error.reason or "one of them is not PEM"


def _new_context() -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(["http/1.1"])
    return context


def _load(certificate: Path, key: Path) -> ssl.SSLContext:
    context = _new_context()
    try:
        context.load_cert_chain(certificate, key, _no_password)
    except OSError as error:
        raise SetupError(
            f"cannot use {certificate} with {key} ({_cause(error)}): "
            "set tls.certificate to a chain in PEM, and tls.key to its key"
        ) from error
    return context


def _file_versions(*paths: Path) -> object:
    """Uses ctime, which also changes when a file that could not be read gets the right mode."""
    try:
        return [(status.st_ino, status.st_ctime_ns) for status in map(os.stat, paths)]
    except OSError:
        return None


def gateway_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.tls.names:
        return renewing_context(cluster_authority(settings))
    return _from_files(settings.tls)


def node_context(settings: Settings, home: Path) -> ssl.SSLContext | None:
    """Also leaves the authority's certificate in the home, for the commands on this host."""
    path = home / AUTHORITY_FILE
    if not settings.tls.names:
        path.unlink(missing_ok=True)
        return _from_files(settings.tls)
    if settings.cluster.catalog_url:
        authority = cluster_authority(settings)
    else:
        authority = ServerAuthority(ensure_tls_secret(home), covered_names(settings))
    certificate = authority.certificate()
    # Written only if it differs, so that a full disk cannot stop a restart.
    if not path.exists() or path.read_bytes() != certificate:
        write_file(path, certificate, replace=True)
        logger.info("The certificate authority is new. Clients need `aenv env` or `aenv authority`")
    return renewing_context(authority)


def renewing_context(
    authority: ServerAuthority, clock: Callable[[], datetime] = lambda: datetime.now(UTC)
) -> ssl.SSLContext:
    """Renews during a handshake, so a server that was idle or suspended never serves an old one."""
    issued, current = clock(), _new_context()
    authority.issue_into(current, issued)

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal issued, current
        if not issued <= (now := clock()) < issued + CERTIFICATE_LIFE / 2:
            authority.issue_into(renewed := _new_context(), now)
            issued, current = now, renewed
        connection.context = current

    first = current
    first.sni_callback = choose
    return first


def _from_files(settings: TlsSettings) -> ssl.SSLContext | None:
    if not (settings.certificate and settings.key):
        return None
    paths = settings.certificate, settings.key
    versions, current = _file_versions(*paths), _load(*paths)

    def choose(connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        nonlocal versions, current
        if (latest := _file_versions(*paths)) != versions:
            versions = latest
            try:
                current = _load(*paths)
            except SetupError as error:  # as between the renewals of the two files
                logger.warning("The earlier certificate stays in use: %s", error)
        connection.context = current

    first = current
    first.sni_callback = choose
    return first
