"""The file in which `aenv auth` saves a server's URL and key. AgentENV uses the same file."""

import json
import os
import re
import sys
from pathlib import Path
from urllib.parse import quote, urlsplit

from aenv_core.interfaces.provider import ServerAccess
from aenv_core.model.errors import SetupError

_CURE = "run `aenv auth` to write it anew"


def credentials_path() -> Path:
    home = Path(os.path.expanduser("~"))
    if sys.platform == "darwin":
        return home / "Library/Application Support/aenv/credentials"
    configs = Path(os.environ.get("XDG_CONFIG_HOME", ""))
    return (configs if configs.is_absolute() else home / ".config") / "aenv/credentials"


def read_credentials() -> ServerAccess | None:
    path = credentials_path()
    # `lexists` is also false in a home that is another user's, as it can be after `su`.
    if not os.path.lexists(path):
        return None
    from aenv_core.settings.file import parse_toml

    try:
        saved = parse_toml(path.read_bytes(), path)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; {_CURE}") from error
    for name in ("url", "api_key"):
        if not isinstance(saved.get(name), str):
            raise SetupError(f'{path} has no line {name} = "..."; {_CURE}')
    if unknown := saved.keys() - {"url", "api_key"}:
        raise SetupError(f"{path} has the unknown key {min(unknown)!r}; remove it")
    url = checked_url(saved["url"], f"the url in {path}")
    return ServerAccess(url, checked_key(saved["api_key"], f"the api_key in {path}"), str(path))


def save_credentials(url: str, key: str) -> None:
    from aenv_core.durable import make_folder, write_file

    path = Path(os.path.realpath(credentials_path()))
    make_folder(path.parent, 0o700)
    # For ASCII, JSON's strings are TOML's.
    text = f"url = {json.dumps(url)}\napi_key = {json.dumps(key)}\n"
    write_file(path, text.encode(), replace=True, mode=0o600)


def _authority_path(url: str) -> Path:
    """A file apart from the credentials, in which an unknown key is an error."""
    parts = urlsplit(url)
    name = f"{quote(parts.hostname or '', safe='')}_{parts.port or 443}.pem"
    return credentials_path().with_name("authorities") / name


def read_authority(url: str) -> str | None:
    path = _authority_path(url)
    return checked_authority(path) if os.path.lexists(path) else None


def save_authority(url: str, authority: str) -> None:
    from aenv_core.durable import make_folder, write_file

    path = _authority_path(url)
    make_folder(path.parent, 0o700)
    write_file(path, authority.encode(), replace=True)


def checked_authority(path: Path) -> str:
    from aenv_core.network.certificates import read_certificates

    try:
        return read_certificates(path).decode()
    except (OSError, ValueError) as error:
        raise SetupError(
            f"cannot use {path} ({getattr(error, 'strerror', None) or error}); "
            "give `aenv auth --authority` the output of `aenv authority` on the server"
        ) from None


def checked_url(text: str, name: str) -> str:
    url = text.strip().rstrip("/")
    if "@" in url:
        raise SetupError(f"{name} must hold no user or password")
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_http = False
    if not is_http or re.search(r"[^!-~]|[?#]", url):
        raise SetupError(f"{name} must look like http://HOST:PORT, not {url!a}")
    return url


def checked_key(text: str, name: str) -> str:
    if not re.fullmatch(r"[!-~]+", key := text.strip()):
        raise SetupError(f"{name} must be one word of ASCII characters")
    return key
