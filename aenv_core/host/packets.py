"""Holding a network namespace's traffic back, in a way that cannot outlive this process."""

import socket
import struct
import threading

from aenv_core.host._netlink import NETLINK_NETFILTER, exchange
from aenv_core.host.namespaces import entered_network

_NFTABLES = 10
_BATCH_BEGIN, _BATCH_END = 16, 17
_NEW_TABLE, _DELETE_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 2, 3, 6
_REQUEST, _CREATE, _NESTED = 1, 0x400, 0x8000
_BOTH_IP_VERSIONS = 1
_OWNED_BY_SOCKET = 2
_HOOKS = {"input": 1, "output": 3}
_DROP, _ACCEPT = 0, 1
_VERDICT_REGISTER, _REGISTER, _MARK, _EQUAL = 0, 1, 3, 0
_TABLE = "aenv-lock"

# Attributes by their numbers in linux/netfilter/nf_tables.h.
_Attributes = list[tuple[int, "int | str | bytes | _Attributes"]]


def _encode(attributes: _Attributes) -> bytes:
    encoded = b""
    for kind, value in attributes:
        match value:
            case int():
                data = struct.pack(">I", value)
            case str():
                data = value.encode() + b"\0"
            case bytes():
                data = value
            case _:
                kind, data = kind | _NESTED, _encode(value)
        encoded += struct.pack("=HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)
    return encoded


def _batch(*commands: tuple[int, _Attributes]) -> bytes:
    def message(kind: int, flags: int, body: bytes) -> bytes:
        return struct.pack("=IHH8x", 16 + len(body), kind, _REQUEST | flags) + body

    subsystem, family = struct.pack(">2xH", _NFTABLES), struct.pack("B3x", _BOTH_IP_VERSIONS)
    body = b"".join(
        message(_NFTABLES << 8 | kind, _CREATE * (kind != _DELETE_TABLE), family + _encode(fields))
        for kind, fields in commands
    )
    return message(_BATCH_BEGIN, 0, subsystem) + body + message(_BATCH_END, 0, subsystem)


def _drop_all_but(mark: int) -> bytes:
    accept: _Attributes = [(1, _VERDICT_REGISTER), (2, [(2, [(1, _ACCEPT)])])]
    is_marked: _Attributes = [(1, _REGISTER), (2, _EQUAL), (3, [(1, struct.pack("=I", mark))])]
    rule: _Attributes = [
        (1, [(1, "meta"), (2, [(1, _REGISTER), (2, _MARK)])]),
        (1, [(1, "cmp"), (2, is_marked)]),
        (1, [(1, "immediate"), (2, accept)]),
    ]
    commands: list[tuple[int, _Attributes]] = [(_NEW_TABLE, [(1, _TABLE), (2, _OWNED_BY_SOCKET)])]
    for chain, hook in _HOOKS.items():
        commands += [
            (_NEW_CHAIN, [(1, _TABLE), (3, chain), (4, [(1, hook), (2, 0)]), (5, _DROP)]),
            (_NEW_RULE, [(1, _TABLE), (2, chain), (4, rule)]),
        ]
    return _batch(*commands)


class PacketLock:
    """Drops every IP packet without the mark. Its nftables table belongs to a socket of ours."""

    def __init__(self, namespace: int, mark: int) -> None:
        with entered_network(namespace):
            self._owner = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)
        try:
            exchange(self._owner, _drop_all_but(mark))
        except BaseException:
            self._owner.close()
            raise
        self._is_held = True

    def release(self) -> None:
        """Takes effect at once. Safe to repeat."""
        if self._is_held:
            self._is_held = False
            try:
                exchange(self._owner, _batch((_DELETE_TABLE, [(1, _TABLE)])))
            finally:
                # Closing waits for a grace period of the kernel's, which can be 20 ms.
                threading.Thread(target=self._owner.close, name="aenv-unlock").start()
