"""How requests are written and replies are read, by the blocking and the async client alike."""

import json
import ssl
from collections.abc import Mapping
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

from aenv_client.errors import (
    BY_STATUS,
    AenvError,
    InvalidRequestError,
    RefusedError,
    UnauthenticatedError,
    UnreachableError,
)
from aenv_core.interfaces.provider import ServerAccess

Json = dict[str, Any]

CONNECT_SECONDS = 10
# Far below any server's limit on idleness, so that no request meets a closing connection.
REUSE_SECONDS = 0.5
NEXT_TOKEN_HEADER = "X-Next-Token"


class Reply(NamedTuple):
    json: Any
    next_token: str | None
    """Leads to the next page of a listing."""


def segment(text: str) -> str:
    """The user's text as one part of a path."""
    if not text:
        raise InvalidRequestError("a name or id is empty")
    if text in (".", ".."):  # httpx and proxies would resolve these.
        return text.replace(".", "%2E")
    return quote(text, safe="", errors="surrogateescape")


def without_none(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def with_query(path: str, query: Json) -> str:
    given = without_none(query)
    return f"{path}?{urlencode(given, errors='surrogateescape')}" if given else path


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        raise InvalidRequestError(f"labels must be a dict of strings, and not {labels!r:.80}")
    return dict(labels)


def label_query(labels: Mapping[str, str] | None) -> str | None:
    """The `metadata` parameter of a listing. E2B's clients quote each name and value twice."""
    quoted = partial(quote, errors="surrogateescape")
    pairs = checked_labels(labels or {}).items()
    return urlencode({quoted(name): quoted(value) for name, value in pairs}) or None


def time_query(moment: datetime | None) -> str | None:
    if moment is not None and not isinstance(moment, datetime):
        raise InvalidRequestError(f"a time must be a datetime, and not {moment!r:.80}")
    return moment.astimezone().isoformat() if moment else None


def checked_timeout(seconds: float) -> float:
    if not seconds > 0:
        raise InvalidRequestError(f"a timeout must be above 0 seconds, and not {seconds}")
    return seconds


def encode(body: Json) -> bytes:
    try:
        return json.dumps(body, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise InvalidRequestError("an argument is not UTF-8, which the API requires") from None


def decode(server: ServerAccess, content: bytes) -> Any:
    try:
        return json.loads(content) if content else None
    except ValueError:
        raise AenvError(f"{server.url} is no aenv server: it sends no JSON") from None


def api_headers(server: ServerAccess) -> dict[str, str]:
    return {"X-API-Key": server.key, "Content-Type": "application/json"}


def refusal(server: ServerAccess, status: int, reason: str, content: bytes) -> RefusedError:
    """The error for a reply whose status is not 2xx."""
    kind = BY_STATUS.get(status, RefusedError)
    try:
        problem = json.loads(content)
        return kind(str(problem["message"]), status, problem.get("code"))
    except (ValueError, LookupError, TypeError):
        return kind(f"{server.url} answered {status} {reason}, unlike aenv", status)


def key_refusal(server: ServerAccess) -> UnauthenticatedError:
    return UnauthenticatedError(f"{server.url} refused the key in {server.source}", 401)


def tls_context(server: ServerAccess) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if server.authority:
        context.load_verify_locations(cadata=server.authority)
    return context


def connect_failure(server: ServerAccess, error: BaseException) -> AenvError:
    """The error for a connection that could not be made."""
    if problem := getattr(error, "verify_message", None):
        return AenvError(
            f"the certificate of {server.url} is refused ({problem}): "
            "set E2B_API_URL to a name that it covers, or give its authority "
            "to `aenv auth --authority` or in SSL_CERT_FILE"
        )
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return UnreachableError(
        f"no aenv server answers at {server.url} ({cause}): "
        "start `aenv serve`, or run `aenv auth`, or set E2B_API_URL"
    )


# How http.client and httpx report a server that hangs up on a request, or answers with an alert.
_CAUSES_AT_A_TLS_PORT = (
    "RemoteDisconnected",
    "BadStatusLine",
    "Connection reset by peer",
    "RemoteProtocolError",
    "ReadError",
)


def lost_connection(server: ServerAccess, cause: str) -> UnreachableError:
    if "Timeout" in cause:  # the name of a socket's error, or of one from httpx
        return UnreachableError(f"timed out waiting for {server.url}")
    problem = f"lost the connection to {server.url} ({cause})"
    if server.url.startswith("http://") and cause in _CAUSES_AT_A_TLS_PORT:
        problem += ": if that port has TLS, begin the URL with https://"
    return UnreachableError(problem)
