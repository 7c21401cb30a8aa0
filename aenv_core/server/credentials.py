"""The home's API key and secrets, made at the first start."""

import logging
import re
import secrets
from pathlib import Path

from aenv_core.durable import make_folder, write_file
from aenv_core.ids import new_api_key
from aenv_core.model.errors import SetupError
from aenv_core.settings.schema import Settings

logger = logging.getLogger(__name__)

_API_KEY = "secrets/api-key"
_SIGNING_SECRET = "secrets/signing-secret"
_TLS_SECRET = "secrets/tls-secret"


def ensure_api_key(settings: Settings, home: Path) -> str:
    if settings.api_key:
        logger.info("The API key comes from the settings")
        return settings.api_key.get_secret_value()
    _create(home / _API_KEY, new_api_key())
    logger.info("The API key is in %s", home / _API_KEY)
    return stored_api_key(home)


def ensure_signing_secret(home: Path) -> bytes:
    return _ensure_secret(home / _SIGNING_SECRET)


def ensure_tls_secret(home: Path) -> bytes:
    return _ensure_secret(home / _TLS_SECRET)


def _ensure_secret(path: Path) -> bytes:
    _create(path, secrets.token_hex(32))
    return bytes.fromhex(_read(path, rb"[0-9a-f]{64}"))


def stored_api_key(home: Path) -> str:
    path = home / _API_KEY
    try:
        return _read(path, rb"[!-~]+")
    except FileNotFoundError as error:
        raise SetupError(f"there is no API key at {path}; start `aenv serve` first") from error
    except PermissionError as error:
        raise SetupError(f"only root can read {path}; use sudo, or set AENV_API_KEY") from error


def _create(path: Path, secret: str) -> None:
    if not path.exists():
        make_folder(path.parent, 0o700)
        write_file(path, f"{secret}\n".encode(), replace=False)


def _read(path: Path, form: bytes) -> str:
    secret = path.read_bytes().strip()
    if not re.fullmatch(form, secret):
        raise SetupError(f"{path} is damaged; restore it, or remove it to have a new one made")
    return secret.decode()
