"""The files of a volume that a guest has mounted. `agent/volume.c` is the guest's side."""

import struct
from collections.abc import AsyncGenerator, AsyncIterable
from dataclasses import astuple, dataclass
from enum import IntEnum

from aenv_core.guest import wire
from aenv_core.guest.channel import Channel
from aenv_core.guest.helpers import Helper
from aenv_core.model.volume import Attributes, VolumeEntry

_NOT_GIVEN = 0xFFFF_FFFF
_MAX_DEPTH = 4096
_NONE = Attributes()


class _Operation(IntEnum):
    STAT, LIST, READ, WRITE, MAKE_DIR, SET_ATTRIBUTES, REMOVE = range(7)


def _entry(record: wire.Fields) -> VolumeEntry:
    kind = record.text(), record.u32(), record.i64(), record.u32(), record.u32()
    return VolumeEntry(*kind, record.i64(), record.i64(), record.i64(), record.text() or None)


@dataclass(frozen=True)
class VolumeFiles:
    """Each path starts with a slash, which stands for `_root`."""

    _channel: Channel
    _root: str

    def _helper(
        self, operation: _Operation, path: str, given: Attributes = _NONE, number: int = 0
    ) -> Helper:
        values = (_NOT_GIVEN if value is None else value for value in astuple(given))
        fields = wire.text(self._root) + wire.U32.pack(operation) + wire.text(path)
        flags = {_Operation.READ: wire.BULK, _Operation.WRITE: wire.BULK | wire.WITH_STDIN}
        fields += struct.pack("<4I", *values, number)
        return Helper(self._channel, "volume", "0", fields, flags.get(operation, 0))

    async def stat(self, path: str) -> VolumeEntry:
        with self._helper(_Operation.STAT, path) as helper:
            return _entry(await helper.only_record())

    async def list_dir(self, path: str, depth: int) -> list[VolumeEntry]:
        with self._helper(_Operation.LIST, path, number=min(depth, _MAX_DEPTH)) as helper:
            return await helper.records(_entry)

    async def read(self, path: str) -> AsyncGenerator[bytes]:
        """The first piece is empty, and says that the file is open."""
        with self._helper(_Operation.READ, path) as helper:
            await helper.record()
            yield b""
            while data := await helper.raw():
                yield data

    async def write(
        self, path: str, given: Attributes, content: AsyncIterable[bytes], force: bool
    ) -> VolumeEntry:
        with self._helper(_Operation.WRITE, path, given, force) as helper:
            await helper.feed(content)
            return _entry(await helper.only_record())

    async def make_dir(self, path: str, given: Attributes, force: bool) -> VolumeEntry:
        with self._helper(_Operation.MAKE_DIR, path, given, force) as helper:
            return _entry(await helper.only_record())

    async def set_attributes(self, path: str, given: Attributes) -> VolumeEntry:
        with self._helper(_Operation.SET_ATTRIBUTES, path, given) as helper:
            return _entry(await helper.only_record())

    async def remove(self, path: str) -> None:
        with self._helper(_Operation.REMOVE, path) as helper:
            await helper.finish()
