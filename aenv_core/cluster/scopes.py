"""A client's request as JSON, with every byte of its head kept."""

from starlette.types import Scope

from aenv_core.cluster.wire import Head

_AS_THEY_ARE = ("http_version", "method", "scheme", "path", "client", "server")
_BYTES = ("raw_path", "query_string")

Headers = list[tuple[bytes, bytes]]


def pack_headers(headers: Headers) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers]


def unpack_headers(headers: list[tuple[str, str]]) -> Headers:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def pack_scope(scope: Scope) -> Head:
    packed = {key: scope[key] for key in _AS_THEY_ARE}
    packed |= {key: scope[key].decode("latin-1") for key in _BYTES}
    return packed | {"headers": pack_headers(scope["headers"])}


def unpack_scope(packed: Head) -> Scope:
    scope = packed | {key: packed[key].encode("latin-1") for key in _BYTES}
    fixed = {"type": "http", "asgi": {"version": "3.0", "spec_version": "2.3"}, "root_path": ""}
    return scope | fixed | {"headers": unpack_headers(packed["headers"])}
