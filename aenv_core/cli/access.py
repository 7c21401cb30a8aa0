"""Public: which server a client calls, and with which key. A key goes only to its own server."""

import os
from contextlib import suppress
from dataclasses import replace
from urllib.parse import urlsplit

from aenv_core.cli.credentials import checked_key, checked_url, read_authority, read_credentials
from aenv_core.interfaces.provider import ServerAccess
from aenv_core.model.errors import SetupError

URL_VARIABLE = "E2B_API_URL"
KEY_VARIABLE = "E2B_API_KEY"

_LOOPBACK = "127.0.0.1"


def find_server(url: str | None = None, key: str | None = None) -> ServerAccess:
    """From the arguments, else the variables, the saved credentials or this machine's home."""
    server = _find_url_and_key(url, key)
    if urlsplit(server.url).scheme != "https":
        return server
    from aenv_core.cli.local import local_authority

    return replace(server, authority=read_authority(server.url) or local_authority(server.url))


def _find_url_and_key(url: str | None, key: str | None) -> ServerAccess:
    if url is not None and key is not None:
        source = "the argument api_key"
        return ServerAccess(checked_url(url, "the url"), checked_key(key, source), source)
    if url is not None or key is not None:
        raise SetupError("give both a url and an api_key, or neither")
    url, key = (os.environ.get(name, "").strip() for name in (URL_VARIABLE, KEY_VARIABLE))
    url = url and checked_url(url, URL_VARIABLE)
    key = key and checked_key(key, KEY_VARIABLE)
    if url and key:
        return ServerAccess(url, key, KEY_VARIABLE)
    saved = read_credentials()
    if url:
        return _with_known_key(url, saved)
    if key and saved and key != saved.key and _address_of(saved.url)[1] not in (_LOOPBACK, "::1"):
        # The variable may well hold a key to E2B's cloud.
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


def _with_known_key(url: str, saved: ServerAccess | None) -> ServerAccess:
    if saved and _address_of(saved.url) == _address_of(url):
        return saved
    from aenv_core.cli.local import local_server

    with suppress(SetupError):
        local = local_server()
        if _address_of(local.url) == _address_of(url):
            return local
    raise SetupError(f"no key is known for {url}; set {KEY_VARIABLE}, or run `aenv auth`")


def _address_of(url: str) -> tuple[str, str | None, int, str]:
    parts = urlsplit(url)
    host = _LOOPBACK if parts.hostname == "localhost" else parts.hostname
    return parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80), parts.path
