"""How a request names a sandbox and a port, and the domain that lets clients do so."""

import binascii
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from starlette.types import Scope

from aenv_core.model.errors import InvalidRequestError

ENVD_PORT = 49983

_ID_HEADER = b"e2b-sandbox-id"
_PORT_HEADER = b"e2b-sandbox-port"
_AGENTENV_ID_HEADER = b"x-agentenv-sandbox-id"
_AGENTENV_PORT_HEADER = b"x-agentenv-target-port"
_ROUTING_HEADERS = (_ID_HEADER, _PORT_HEADER, _AGENTENV_ID_HEADER, _AGENTENV_PORT_HEADER)
_PROXY_PREFIX = b"/proxy"
_LABEL = re.compile(rb"([0-9]{1,5})-([a-z0-9]+)\.(.+)")
_PORT_SUFFIX = re.compile(r":[0-9]+\Z")
_THIS_MACHINE = ("localhost", "127.0.0.1", "[::1]", "0.0.0.0", "[::]")
# Clients put `<port>-<id>.` before the domain. With these credentials at the domain's start,
# that label becomes part of the URL's user name, and needs no wildcard DNS.
_URL_CREDENTIALS = "aenv:port"


class Address(NamedTuple):
    sandbox_id: str
    port: int
    headers: Sequence[bytes] = ()
    """The headers that carried the address, which mean nothing to the sandbox."""

    def inner_request(self, scope: Scope) -> Scope:
        """Remove `/proxy` if headers gave the address. Otherwise the path is all the sandbox's."""
        return without_proxy_prefix(scope) if self.headers == _ROUTING_HEADERS else scope


class Addressing:
    """Finds the sandbox and port in a request's headers, host name or URL credentials."""

    def __init__(self, proxy_domains: Sequence[str]) -> None:
        self._advertised = proxy_domains[0] if proxy_domains else None
        self._hosts = {"localhost"}
        self._credentials = {_URL_CREDENTIALS.encode()}
        for domain in proxy_domains:
            credentials, _, host = domain.rpartition("@")
            if credentials:
                self._credentials.add(credentials.encode())
            else:
                self._hosts.add(_without_port(host).lower())

    def domain(self, api_host: str, *, is_tls: bool = False) -> str:
        """What `get_host` appends to `<port>-<id>.`, for a client that called `api_host`."""
        if self._advertised:
            return self._advertised
        name = _without_port(api_host)
        # Clients accept no certificate for *.localhost.
        if name.lower() in _THIS_MACHINE and not is_tls:
            return "localhost" + api_host[len(name) :]
        return f"{_URL_CREDENTIALS}@{api_host}"

    def find(self, headers: Iterable[tuple[bytes, bytes]]) -> Address | None:
        fields = dict(headers)
        if (sandbox_id := fields.get(_AGENTENV_ID_HEADER, fields.get(_ID_HEADER))) is not None:
            text = fields.get(_AGENTENV_PORT_HEADER, fields.get(_PORT_HEADER))
            if text is None and _ID_HEADER not in fields:
                raise InvalidRequestError("the x-agentenv-target-port header is missing")
            port = ENVD_PORT if text is None else _port(text)
            return Address(sandbox_id.decode("latin-1"), port, _ROUTING_HEADERS)
        label = _LABEL.fullmatch(fields.get(b"host", b"").lower())
        if label and _without_port(label[3].decode("latin-1")).rstrip(".") in self._hosts:
            return Address(label[2].decode(), _port(label[1]))
        label = _LABEL.fullmatch(basic_credentials(fields.get(b"authorization", b"")) or b"")
        if label and label[3] in self._credentials:
            return Address(label[2].decode(), _port(label[1]), (b"authorization",))
        return None


def addressed_to_envd(
    headers: Iterable[tuple[bytes, bytes]], sandbox_id: str
) -> list[tuple[bytes, bytes]]:
    kept = [field for field in headers if field[0] not in _ROUTING_HEADERS]
    return [*kept, (_ID_HEADER, sandbox_id.encode())]


def has_proxy_prefix(scope: Scope) -> bool:
    path: bytes = scope["raw_path"]
    return path == _PROXY_PREFIX or path.startswith(_PROXY_PREFIX + b"/")


def without_proxy_prefix(scope: Scope) -> Scope:
    if not has_proxy_prefix(scope):
        return scope
    size = len(_PROXY_PREFIX)
    return {
        **scope,
        "path": scope["path"][size:] or "/",
        "raw_path": scope["raw_path"][size:] or b"/",
    }


def basic_credentials(authorization: bytes) -> bytes | None:
    """`user:password`, if the header is well-formed Basic authentication."""
    scheme, _, encoded = authorization.partition(b" ")
    if scheme.lower() != b"basic":
        return None
    try:
        return binascii.a2b_base64(encoded.strip(), strict_mode=True)
    except binascii.Error:
        return None


def _port(text: bytes) -> int:
    if len(text) <= 5 and text.isdigit() and 0 < int(text) < 65536:
        return int(text)
    raise InvalidRequestError(f"{text.decode('latin-1')!r} is not a port from 1 to 65535")


def _without_port(host: str) -> str:
    return _PORT_SUFFIX.sub("", host)
