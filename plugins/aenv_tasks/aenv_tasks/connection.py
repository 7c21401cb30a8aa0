"""Which server to talk to. Left to itself, the SDK would pick E2B's cloud."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from e2b import E2B, AuthenticationException

from aenv_core.model.errors import SetupError
from aenv_tasks.errors import describe

LocalServer = Callable[[], tuple[str, str]]
"""Gives the URL and the key of this machine's server. The `aenv` command provides it."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(repr=False)
    key_source: str


def connect(environ: Mapping[str, str], local_server: LocalServer) -> E2B:
    """A client whose server has answered and accepted its key."""
    endpoint = find_endpoint(environ, local_server)
    client = E2B(api_url=endpoint.url, sandbox_url=endpoint.url, api_key=endpoint.key, debug=False)
    try:
        client.Template.exists("base", request_timeout=15)
    except AuthenticationException as error:
        raise SetupError(
            f"{endpoint.url} refused the key in {endpoint.key_source}: set E2B_API_KEY to its key"
        ) from error
    except Exception as error:
        raise SetupError(
            f"no aenv server answers at {endpoint.url} ({describe(error):.200}): "
            "start `aenv serve`, or set E2B_API_URL"
        ) from error
    return client


def find_endpoint(environ: Mapping[str, str], local_server: LocalServer) -> Endpoint:
    url = environ.get("E2B_API_URL", "").strip().rstrip("/")
    key = environ.get("E2B_API_KEY", "").strip()
    if url and not _is_http_url(url):
        raise SetupError(f"E2B_API_URL must look like http://HOST:PORT, not {url!r}")
    if url and key:
        return Endpoint(url, key, "E2B_API_KEY")
    try:
        local_url, local_key = local_server()
    except SetupError as error:
        raise SetupError(f"{error} (or set both E2B_API_URL and E2B_API_KEY)") from error
    if key:
        return Endpoint(local_url, key, "E2B_API_KEY")
    if url and url.replace("//localhost:", "//127.0.0.1:") != local_url:
        raise SetupError(f"set E2B_API_KEY to the key of {url}; this home's is for {local_url}")
    return Endpoint(local_url, local_key, "this home")


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
