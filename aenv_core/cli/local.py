"""Finds the URL and key of the server that runs on this machine's home."""

import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from aenv_core.cli.credentials import checked_key
from aenv_core.interfaces.provider import ServerAccess
from aenv_core.model.errors import SetupError
from aenv_core.settings.file import DEFAULT_HOME, find_file, read_file


def local_server() -> ServerAccess:
    # Importing the settings' schema takes ten times as long as a command, so first try without it.
    with suppress(OSError, ValueError, SetupError):
        home = _unchecked_home()
        if url := _served_url(home):
            if key := _unchecked("api_key"):
                return ServerAccess(url, checked_key(key, "api_key"), "the setting api_key")
            path = home / "secrets/api-key"
            return ServerAccess(url, checked_key(path.read_text(), "the key"), str(path))
    from aenv_core.server.credentials import stored_api_key
    from aenv_core.settings.sources import Sources

    settings = Sources.read().settings()
    if settings.api_key:
        return ServerAccess(local_url(), settings.api_key.get_secret_value(), "the setting api_key")
    stored_api_key(settings.home_path)
    # Whatever else listens at the usual address must not get this home's key.
    raise SetupError(f"no server runs on {settings.home_path}; start `aenv serve` first")


def local_url() -> str:
    """The running server's URL or, if the user may not read the home, the configured URL."""
    if url := _served_url(_unchecked_home()):
        return url
    from aenv_core.server.listener import client_url
    from aenv_core.settings.sources import Sources
    from aenv_core.settings.values import split_address

    settings = Sources.read().settings()
    return client_url(*split_address(settings.listen), settings.tls)


def local_authority(url: str) -> str | None:
    """The authority of this machine's server, if that server has one and serves at `url`'s port."""
    with suppress(OSError, ValueError, SetupError):
        home = _unchecked_home()
        if (served := _served_url(home)) and urlsplit(served).port == (urlsplit(url).port or 443):
            from aenv_core.server.lock import AUTHORITY_FILE

            return (home / AUTHORITY_FILE).read_text()
    return None


def _unchecked_home() -> Path:
    return Path(os.path.expanduser(_unchecked("home_path") or DEFAULT_HOME))


def _unchecked(setting: str) -> str:
    """A top-level setting's text, without the schema's validation."""
    for name, value in os.environ.items():
        if name.lower() == f"aenv_{setting}":
            return value
    path = find_file(None)
    return str(read_file(path).get(setting, "")) if path else ""


def _served_url(home: Path) -> str | None:
    if os.name != "posix":
        return None
    from aenv_core.server.lock import served_url

    return served_url(home)
