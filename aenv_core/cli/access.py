"""Which server the commands call, and with which key. A key goes only to its own server."""

import os
from urllib.parse import urlsplit

from aenv_core.cli.credentials import checked_key, checked_url, read_credentials
from aenv_core.interfaces.provider import ServerAccess
from aenv_core.model.errors import SetupError

URL_VARIABLE = "E2B_API_URL"
KEY_VARIABLE = "E2B_API_KEY"

_LOOPBACK = "127.0.0.1"


def find_server() -> ServerAccess:
    """By the variables, else the saved credentials, else this machine's home."""
    url, key = (os.environ.get(name, "").strip() for name in (URL_VARIABLE, KEY_VARIABLE))
    url = url and checked_url(url, URL_VARIABLE)
    key = key and checked_key(key, KEY_VARIABLE)
    if url and key:
        return ServerAccess(url, key, KEY_VARIABLE)
    saved = read_credentials()
    if url:
        return _with_its_key(url, saved)
    if key and saved and key != saved.key and _place(saved.url)[1] not in (_LOOPBACK, "::1"):
        # It may well be a key to E2B's cloud.
        raise SetupError(
            f"{KEY_VARIABLE} is not the key saved for {saved.url}; "
            f"unset it, or set {URL_VARIABLE} to the server that it is for"
        )
    if saved:
        return ServerAccess(saved.url, key, KEY_VARIABLE) if key else saved
    from aenv_core.cli.local import local_server, local_url

    try:
        return ServerAccess(local_url(), key, KEY_VARIABLE) if key else local_server()
    except SetupError as error:
        raise SetupError(
            f"{error} (or run `aenv auth`, or set {URL_VARIABLE} and {KEY_VARIABLE})"
        ) from error


def _with_its_key(url: str, saved: ServerAccess | None) -> ServerAccess:
    if saved and _place(saved.url) == _place(url):
        return saved
    from aenv_core.cli.local import local_server

    try:
        local = local_server()
    except SetupError:
        local = None
    if local and _place(local.url) == _place(url):
        return local
    raise SetupError(f"no key is known for {url}; set {KEY_VARIABLE}, or run `aenv auth`")


def _place(url: str) -> tuple[str, str | None, int, str]:
    parts = urlsplit(url)
    host = _LOOPBACK if parts.hostname == "localhost" else parts.hostname
    return parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80), parts.path
