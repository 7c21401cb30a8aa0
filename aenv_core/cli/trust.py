"""A client's trust in a server that has its own certificate authority."""

import hashlib
import os
import ssl
from pathlib import Path

from aenv_core.durable import make_folder, write_file
from aenv_core.model.errors import SetupError
from aenv_core.network import certificates

# A home and its cache are closed to the user who runs `eval "$(sudo aenv env)"`.
_ROOTS_FOLDER = Path("/var/cache/aenv-trust")
_REPLACING = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
"""The file that one of these variables names takes the place of the system's authorities."""
_ADDING = "NODE_EXTRA_CA_CERTS"


def trust_variables(authority: str) -> dict[str, str]:
    """Variables that add `authority` to all that each program trusts already."""
    usual = _named_by("SSL_CERT_FILE") or _system_authorities()
    trusted = {name: _named_by(name) or usual for name in _REPLACING}
    trusted[_ADDING] = _named_by(_ADDING)
    return {
        name: str(_saved(certificates.join([earlier, authority.encode()])))
        for name, earlier in trusted.items()
    }


def _named_by(variable: str) -> bytes:
    try:
        return Path(os.environ[variable]).read_bytes()
    except (KeyError, OSError):  # as after the cache was cleared
        return b""


def _system_authorities() -> bytes:
    if bundle := certificates.host_bundle(Path("/")):
        return bundle
    found = ssl.create_default_context().get_ca_certs(binary_form=True)
    if not found:
        raise SetupError("found none of this system's authorities; set SSL_CERT_FILE to their file")
    return "".join(map(ssl.DER_cert_to_PEM_cert, found)).encode()


def _folder() -> Path:
    if (caches := Path(os.environ.get("XDG_CACHE_HOME", ""))).is_absolute():
        return caches / "aenv-trust"
    if os.name == "posix" and os.geteuid() == 0:
        return _ROOTS_FOLDER
    return Path(os.path.expanduser("~/.cache/aenv-trust"))


def _saved(bundle: bytes) -> Path:
    """The file is named after its content, so a running program's bundle never changes."""
    path = _folder() / f"{hashlib.sha256(bundle).hexdigest()[:16]}.pem"
    umask = os.umask(0o022)
    try:
        if not path.exists() or path.read_bytes() != bundle:
            make_folder(path.parent)
            write_file(path, bundle, replace=True, mode=0o644)
    except OSError as error:
        raise SetupError(
            f"cannot write {path}: {error.strerror}; set XDG_CACHE_HOME to another folder"
        ) from error
    finally:
        os.umask(umask)
    return path
