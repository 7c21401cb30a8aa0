"""The two storage roles: the snapshot store, and block storage."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from aenv_core.interfaces.images import ImageFormat, MappedImage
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

    def open_image(self, file: StoredFile) -> AbstractAsyncContextManager[MappedImage]:
        """For a file of the backend's `image_format`."""

    def report(self, file: StoredFile, cause: str, *, is_lasting: bool = False) -> None:
        """A read of the attached file has failed. If that is lasting, its users are ended."""


class Hint(Protocol):
    """A small note that all nodes share, on how one template's starts read one file."""

    @property
    def key(self) -> str: ...

    async def load(self) -> bytes | None:
        """It is not verified. Never raises."""

    async def keep(self, note: bytes) -> None:
        """Replace it. Never raises."""


class BlockStorage(Protocol):
    @property
    def image_format(self) -> ImageFormat | None:
        """Of the ready-made images that it serves."""

    async def attach(self, file: StoredFile, source: FileSource, hint: Hint | None = None) -> Path:
        """Make the file readable at a local path: the same one until its last release.

        A whole copy at `source.local_path` needs no store. The source's errors pass through.
        A file that is in use from before a restart needs no store either. A `hint` comes with
        each start of a sandbox.
        """

    async def release(self, file: StoredFile) -> None:
        """Undo one `attach`."""
