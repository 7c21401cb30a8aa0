"""A *line* is a connection between two workers, which carries one call at a time.

Its messages are pickles: both ends are forks of one process, and only they can reach the sockets.
"""

import asyncio
import io
import pickle
import struct
from typing import Any

from aenv_core.model.errors import UnavailableError

BUFFER_BYTES = 1 << 20
_SIZE = struct.Struct("=I")


class WorkerLostError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("one of the server's workers was lost in the middle of the call")


def _rebuilt(kind: type[BaseException], arguments: tuple[object, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = arguments
    return error


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """Many of our errors take other arguments than they keep, so pickle cannot call them."""
        if isinstance(value, BaseException) and not isinstance(value, OSError):
            return _rebuilt, (type(value), value.args), vars(value)
        return NotImplemented


class Line:
    """One end of a line. The async methods raise WorkerLostError once it has closed."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.is_reusable = False
        """The caller sets this once its call has ended on both sides."""

    @property
    def is_open(self) -> bool:
        return not (self._writer.is_closing() or self._reader.at_eof())

    def write(self, *message: object) -> None:
        with io.BytesIO() as content:
            content.write(bytes(_SIZE.size))
            _Pickler(content, pickle.HIGHEST_PROTOCOL).dump(message)
            size = content.tell() - _SIZE.size
            content.seek(0)
            content.write(_SIZE.pack(size))
            if not self._writer.is_closing():
                self._writer.write(content.getvalue())

    async def send(self, *message: object) -> None:
        """`write`, and wait while the other end is far behind."""
        self.write(*message)
        try:
            await self._writer.drain()
        except OSError as error:
            raise WorkerLostError from error

    async def read(self) -> Any:
        try:
            (size,) = _SIZE.unpack(await self._reader.readexactly(_SIZE.size))
            return pickle.loads(await self._reader.readexactly(size))
        except (OSError, EOFError) as error:
            raise WorkerLostError from error

    def close(self) -> None:
        """Close after sending what has been written."""
        self._writer.close()
