"""Reads and clears a table's note of where a source was first kept from."""

import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address

from aenv_core.host._netlink import NETLINK_NETFILTER
from aenv_core.network import nftables

_GET_ELEMENT, _ELEMENT = 10 << 8 | 13, 10 << 8 | 12
_FAMILY_IP = 2
_TABLE, _SET, _ELEMENTS = 1, 2, 3
_ITEM = _KEY = _VALUE = 1
_DATA = 2
_NESTED = 0x8000
_HEADERS_BYTES = 20


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    while data:
        size, kind = struct.unpack_from("=HH", data)
        yield kind & ~_NESTED, data[4:size]
        data = data[max(size, 4) + -size % 4 :]


def first_blocked(table: str, source: IPv4Address) -> str | None:
    """In the calling thread's network namespace. It takes no lock, and so does not block."""
    elements = _attribute(_VALUE, source.packed)
    for kind in (_KEY, _ITEM, _ELEMENTS):
        elements = _attribute(kind | _NESTED, elements)
    names = _attribute(_TABLE, table.encode() + b"\0") + _attribute(_SET, b"blocked\0")
    request = nftables.request(_GET_ELEMENT, struct.pack("=B3x", _FAMILY_IP) + names + elements)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as channel:
        channel.send(request)
        reply = channel.recv(4096, socket.MSG_DONTWAIT)
    size, kind = struct.unpack_from("=IH", reply)
    if kind != _ELEMENT:
        return None
    found = reply[_HEADERS_BYTES:size]
    for kind in (_ELEMENTS, _ITEM, _DATA, _VALUE):
        found = dict(_attributes(found))[kind]
    return f"{IPv4Address(found[:4])}:{int.from_bytes(found[4:6])}"


def clear(table: str, source: IPv4Address) -> None:
    if first_blocked(table, source):
        nftables.run(f"delete element ip {table} blocked {{ {source} }}")
