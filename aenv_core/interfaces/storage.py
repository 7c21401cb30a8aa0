"""The two storage roles: the snapshot store, and block storage."""

from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol

from aenv_core.model.snapshot import Chunk, FileIndex, StoredFile


class SnapshotStore(Protocol):
    """Immutable blobs under keys such as `chunks/ab/abcd`. A full store raises DiskFullError."""

    async def put(self, key: str, data: bytes) -> None:
        """Store a blob durably, whole or not at all. A key that exists keeps its first blob."""

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        """Read a blob or a range of it. Raises NotFoundError."""

    async def exists(self, key: str) -> bool: ...

    async def delete(self, key: str) -> None:
        """Remove a blob durably, if it is there."""

    def keys(self, prefix: str) -> AsyncIterator[str]:
        """All that start with the prefix, in order."""


class FileSource(Protocol):
    """Where block storage gets the bytes of stored files."""

    def local_path(self, file: StoredFile) -> Path:
        """Where this node keeps its whole copy of the file, if it has one."""

    async def index(self, file: StoredFile) -> FileIndex:
        """Fetch its index and verify it. Raises NotFoundError or CorruptDataError."""

    async def read_chunk(self, chunk: Chunk) -> bytes:
        """Fetch a chunk and verify it. Raises NotFoundError or CorruptDataError."""


class BlockStorage(Protocol):
    async def attach(self, file: StoredFile, source: FileSource) -> Path:
        """Make the file readable at a local path: the same one until its last release.

        A whole copy at `source.local_path` needs no store. The source's errors pass through.
        """

    async def release(self, file: StoredFile) -> None:
        """Undo one `attach`."""
