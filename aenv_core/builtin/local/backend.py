"""Uses the node's whole copy of a file, and first assembles it if there is none."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import aclosing
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from aenv_core.builtin.disk import DiskThreads
from aenv_core.durable import make_folder, sync
from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.storage import BlockStorage, FileSource, Hint
from aenv_core.model.snapshot import Chunk, Extent, FileIndex, StoredFile

_PARALLEL_CHUNKS = 8

_Share = tuple[Chunk, list[Extent]]


class LocalSettings(BaseModel):
    pass


class LocalBlockStorage:
    image_format = None

    def __init__(self) -> None:
        self._disk = DiskThreads("this node's disk", _PARALLEL_CHUNKS)
        self._assemblies: dict[str, asyncio.Task[None]] = {}

    async def attach(self, file: StoredFile, source: FileSource, hint: Hint | None = None) -> Path:
        path = source.local_path(file)
        # Every start comes by here, and a cached stat costs far less than a thread hop.
        if path.exists():
            return path
        assembly = self._assemblies.get(file.id)
        if assembly is None:
            assembly = asyncio.create_task(self._assemble(file, source, path))
            self._assemblies[file.id] = assembly
            assembly.add_done_callback(partial(self._forget, file.id))
        await asyncio.shield(assembly)
        return path

    async def release(self, file: StoredFile) -> None:
        """The copy stays: it is the node's to evict."""

    async def aclose(self) -> None:
        assemblies = list(self._assemblies.values())
        for assembly in assemblies:
            assembly.cancel()
        await asyncio.gather(*assemblies, return_exceptions=True)
        await self._disk.aclose()

    def _forget(self, file_id: str, assembly: asyncio.Task[None]) -> None:
        del self._assemblies[file_id]
        if not assembly.cancelled():
            assembly.exception()  # Those who still wait are told; the next attach tries again.

    async def _assemble(self, file: StoredFile, source: FileSource, path: Path) -> None:
        # A fixed name, so that the next attempt replaces what a crash left.
        draft = path.with_name(f".{path.name}.draft")
        shares = await self._disk.run(partial(_by_chunk, await source.index(file)))
        try:
            await self._disk.run(partial(_create_sparse, draft, file.size))
            try:
                async with asyncio.TaskGroup() as group:
                    for _ in range(_PARALLEL_CHUNKS):
                        group.create_task(self._fill(draft, shares, source))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None
            await self._disk.run(partial(_publish, draft, path))
        except BaseException:
            await self._disk.run(partial(draft.unlink, missing_ok=True))
            raise

    async def _fill(self, draft: Path, shares: Iterator[_Share], source: FileSource) -> None:
        for chunk, extents in shares:
            await self._disk.run(partial(_write, draft, extents, await source.read_chunk(chunk)))


def _by_chunk(index: FileIndex) -> Iterator[_Share]:
    shares: list[_Share] = [(chunk, []) for chunk in index.chunks]
    for extent in index.extents:
        shares[extent.chunk][1].append(extent)
    return iter(shares)


def _create_sparse(draft: Path, size: int) -> None:
    make_folder(draft.parent)
    draft.unlink(missing_ok=True)
    draft.touch(0o600)
    os.truncate(draft, size)


def _write(draft: Path, extents: list[Extent], data: bytes) -> None:
    # Opened each time: a thread can outlive a cancelled assembly, and with it a shared descriptor.
    with draft.open("r+b") as file:
        for offset, length, _, start in extents:
            file.seek(offset)
            file.write(data[start : start + length])


def _publish(draft: Path, path: Path) -> None:
    draft.chmod(0o400)
    sync(draft)
    draft.rename(path)
    sync(path.parent)


PROVIDER: Provider[LocalSettings, Host, BlockStorage] = Provider(
    api_version=1,
    settings=LocalSettings,
    open=lambda settings, host: aclosing(LocalBlockStorage()),
)
