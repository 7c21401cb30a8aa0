"""Connect's stream framing: a flag byte, a big-endian length of four bytes, the payload."""

import struct
from collections.abc import AsyncIterable, AsyncIterator

from aenv_core.model.errors import InvalidRequestError, UnsupportedError

_HEADER = struct.Struct(">BI")
_COMPRESSED = 1
_END_OF_STREAM = 2


def frame(payload: bytes) -> bytes:
    return _HEADER.pack(0, len(payload)) + payload


def end_frame(payload: bytes = b"{}") -> bytes:
    return _HEADER.pack(_END_OF_STREAM, len(payload)) + payload


def only_message(body: bytes) -> bytes:
    """The request of a server stream."""
    if len(body) < _HEADER.size or _length(body) != len(body) - _HEADER.size:
        raise InvalidRequestError("the request must be exactly one whole Connect frame")
    return body[_HEADER.size :]


async def messages(chunks: AsyncIterable[bytes], limit: int) -> AsyncIterator[bytes]:
    """The requests of a client stream, however its bytes are cut."""
    buffer = bytearray()
    async for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _HEADER.size:
            length = _length(buffer)
            if length > limit:
                raise InvalidRequestError(f"a message is larger than {limit} bytes")
            end = _HEADER.size + length
            if len(buffer) < end:
                break
            payload = bytes(buffer[_HEADER.size : end])
            del buffer[:end]
            yield payload
    if buffer:
        raise InvalidRequestError("the request ends in the middle of a Connect frame")


def _length(data: bytes | bytearray) -> int:
    flags, length = _HEADER.unpack_from(data)
    if flags == _COMPRESSED:
        raise UnsupportedError("compressed Connect frames are not supported")
    if flags:
        raise InvalidRequestError(f"a request's Connect frame has the flags {flags:#04x}, not 0")
    return int(length)
