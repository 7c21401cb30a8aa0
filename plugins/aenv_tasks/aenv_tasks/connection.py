"""Which server to talk to. Left to itself, the SDK would pick E2B's cloud."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from e2b import E2B, AuthenticationException

from aenv_core.model.errors import SetupError
from aenv_tasks.errors import describe


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(repr=False)
    key_source: str


def connect(environ: Mapping[str, str]) -> E2B:
    """A client whose server has answered and accepted its key."""
    endpoint = find_endpoint(environ)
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


def find_endpoint(environ: Mapping[str, str]) -> Endpoint:
    named_url = environ.get("E2B_API_URL", "").strip().rstrip("/")
    host = _host(named_url) if named_url else "localhost"
    url = named_url or f"http://{environ.get('AENV_LISTEN') or '127.0.0.1:8000'}"
    if key := environ.get("E2B_API_KEY", "").strip():
        return Endpoint(url, key, "E2B_API_KEY")
    if not _is_loopback(host):
        raise SetupError(f"set E2B_API_KEY to the key of {url}: this home's is not sent elsewhere")
    if key := environ.get("AENV_API_KEY", "").strip():
        return Endpoint(url, key, "AENV_API_KEY")
    path = Path(environ.get("AENV_HOME_PATH") or "/var/lib/aenv") / "secrets/api-key"
    try:
        return Endpoint(url, path.read_text().strip(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path} ({error.strerror}): set E2B_API_KEY") from error


def _host(url: str) -> str:
    try:
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.hostname
    except ValueError:
        pass
    raise SetupError(f"E2B_API_URL must look like http://HOST:PORT, not {url!r}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
