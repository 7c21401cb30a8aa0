"""The little of DNS that the gate needs: a query's name, and an answer's addresses (RFC 1035)."""

import asyncio
import secrets
import socket
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address

from aenv_core.model.network import domain_name
from aenv_core.network.gate.orders import DNS_PORT
from aenv_core.network.gate.streams import receive, receive_exactly, send

SERVER_FAILURE = 2
NO_SUCH_NAME = 3

_HEADER = struct.Struct(">HHHHHH")
_RECORD = struct.Struct(">HHIH")
_IS_REPLY, _OPCODE, _TRUNCATED, _RECURSE, _CAN_RECURSE, _CODE = 0x8000, 0x7800, 512, 256, 128, 15
_ADDRESS = _INTERNET = 1
_POINTER = 0xC0
_ATTEMPT_SECONDS = 2
_ROUNDS = 2


class Query:
    """Raises ValueError unless it is one plain question."""

    def __init__(self, message: bytes) -> None:
        labels: list[bytes] = []
        at = _HEADER.size
        try:
            self._id, flags, *counts, _ = _HEADER.unpack_from(message)
            while 0 < (size := message[at]) < 64 and len(labels) < 128:
                labels.append(message[at + 1 : at + 1 + size])
                at += 1 + size
        except (struct.error, IndexError):
            raise ValueError("the query is cut short") from None
        if size or flags & (_IS_REPLY | _OPCODE) or counts != [1, 0, 0] or len(message) < at + 5:
            raise ValueError("it is not one question")
        self.message = message
        self._question = message[_HEADER.size : at + 5]
        # A dot within a label would make the name look like one of another domain.
        is_plain = not any(b"." in label for label in labels)
        self.name = domain_name(b".".join(labels).decode("latin-1")) if is_plain else None

    @classmethod
    def for_addresses(cls, name: str) -> "Query":
        labels = b"".join(bytes([len(label)]) + label for label in name.encode().split(b"."))
        header = _HEADER.pack(secrets.randbits(16), _RECURSE, 1, 0, 0, 0)
        return cls(header + labels + struct.pack(">xHH", _ADDRESS, _INTERNET))

    def failure(self, code: int) -> bytes:
        flags = _IS_REPLY | _RECURSE | _CAN_RECURSE | code
        return _HEADER.pack(self._id, flags, 1, 0, 0, 0) + self._question

    def is_answered_by(self, reply: bytes) -> bool:
        question = reply[_HEADER.size :][: len(self._question)]
        return reply[:2] == self.message[:2] and question.lower() == self._question.lower()

    def addresses_in(self, reply: bytes) -> list[IPv4Address]:
        """A resolver has followed any aliases, so every address is one of this name's."""
        found, at = [], _HEADER.size + len(self._question)
        with suppress(struct.error, IndexError, ValueError):
            for _ in range(_HEADER.unpack_from(reply)[3]):
                while 0 < reply[at] < _POINTER:
                    at += 1 + reply[at]
                at += 2 if reply[at] else 1
                kind, _, _, size = _RECORD.unpack_from(reply, at)
                at += _RECORD.size + size
                if kind == _ADDRESS:
                    found.append(IPv4Address(reply[at - size : at]))
        return found


class Resolvers:
    def __init__(
        self, servers: Sequence[IPv4Address], new_socket: Callable[[int], socket.socket]
    ) -> None:
        self._servers = list(servers)
        self._new_socket = new_socket

    async def look_up(self, name: str) -> list[IPv4Address]:
        query = Query.for_addresses(name)
        reply = await self.ask(query, socket.SOCK_DGRAM)
        if _flags(reply) & _TRUNCATED:
            reply = await self.ask(query, socket.SOCK_STREAM)
        return query.addresses_in(reply)

    async def ask(self, query: Query, kind: int) -> bytes:
        for server in self._servers * _ROUNDS:
            with suppress(OSError):
                async with asyncio.timeout(_ATTEMPT_SECONDS):
                    reply = await self._ask_one(server, query, kind)
                if query.is_answered_by(reply) and _flags(reply) & _CODE in (0, NO_SUCH_NAME):
                    # So that a dead resolver delays only one query.
                    self._servers.sort(key=server.__ne__)
                    return reply
        return query.failure(SERVER_FAILURE)

    async def _ask_one(self, server: IPv4Address, query: Query, kind: int) -> bytes:
        with self._new_socket(kind) as connection:
            await asyncio.get_running_loop().sock_connect(connection, (str(server), DNS_PORT))
            if kind == socket.SOCK_DGRAM:
                await send(connection, query.message)
                return await receive(connection)
            await send_framed(connection, query.message)
            return await receive_framed(connection)


async def send_framed(connection: socket.socket, message: bytes) -> None:
    await send(connection, len(message).to_bytes(2) + message)


async def receive_framed(connection: socket.socket) -> bytes:
    return await receive_exactly(connection, int.from_bytes(await receive_exactly(connection, 2)))


def _flags(message: bytes) -> int:
    return int.from_bytes(message[2:4])
