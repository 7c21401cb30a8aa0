"""A stored file in the snapshot store: compressed chunks named by content, and their index."""

import asyncio
import errno
import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import zstandard
from pydantic import BaseModel, ValidationError

from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import CorruptDataError
from aenv_core.model.snapshot import Chunk, StoredFile

CHUNK_SIZE = 1 << 20


class _Index(BaseModel):
    version: Literal[1] = 1
    file: StoredFile
    chunks: list[Chunk]


def _chunk_key(digest: str) -> str:
    return f"chunks/{digest[:2]}/{digest}"


def _index_key(file: StoredFile) -> str:
    return f"files/{file.id}"


def _cut(path: Path) -> Iterator[tuple[Chunk, bytes]]:
    """Skips holes and zeros."""
    offset = 0
    while True:
        with open(path, "rb", buffering=0) as file:
            try:
                offset = file.seek(offset, os.SEEK_DATA) // CHUNK_SIZE * CHUNK_SIZE
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            data = os.pread(file.fileno(), CHUNK_SIZE, offset)
            # Sandboxes read through their own cache, so this copy would only crowd it out.
            os.posix_fadvise(file.fileno(), offset, CHUNK_SIZE, os.POSIX_FADV_DONTNEED)
        if data != bytes(len(data)):
            yield Chunk(offset, len(data), hashlib.sha256(data).hexdigest()), data
        offset += CHUNK_SIZE


def _verified(chunk: Chunk, packed: bytes) -> bytes:
    try:
        data = zstandard.ZstdDecompressor().stream_reader(packed).read(chunk.length + 1)
    except zstandard.ZstdError:
        data = b""
    if hashlib.sha256(data).hexdigest() != chunk.digest:
        raise CorruptDataError(f"chunk {chunk.digest} in the snapshot store is damaged")
    return data


class ChunkedFiles:
    """The `FileSource` that block storage reads from."""

    def __init__(self, store: SnapshotStore, folder: Path) -> None:
        self._store = store
        self._folder = folder

    def local_path(self, file: StoredFile) -> Path:
        return self._folder / file.id

    async def is_published(self, file: StoredFile) -> bool:
        return await self._store.exists(_index_key(file))

    async def publish(self, file: StoredFile) -> None:
        """The index goes last, so a file that has one is whole."""
        if await self.is_published(file):
            return
        chunks = []
        pieces = _cut(self.local_path(file))
        while piece := await asyncio.to_thread(next, pieces, None):
            chunk, data = piece
            chunks.append(chunk)
            if not await self._store.exists(_chunk_key(chunk.digest)):
                packed = await asyncio.to_thread(zstandard.compress, data, 1)
                await self._store.put(_chunk_key(chunk.digest), packed)
        index = _Index(file=file, chunks=chunks)
        await self._store.put(_index_key(file), index.model_dump_json().encode())

    async def chunks(self, file: StoredFile) -> Sequence[Chunk]:
        try:
            return _Index.model_validate_json(await self._store.get(_index_key(file))).chunks
        except ValidationError:
            raise CorruptDataError(f"the index of file {file.id} is damaged") from None

    async def read_chunk(self, chunk: Chunk) -> bytes:
        packed = await self._store.get(_chunk_key(chunk.digest))
        return await asyncio.to_thread(_verified, chunk, packed)
