import asyncio
import os
from contextlib import aclosing

import pytest

from aenv_core.builtin.local.backend import LocalBlockStorage
from aenv_core.model.errors import CorruptDataError, DiskFullError
from aenv_core.model.snapshot import Chunk, StoredFile

MIB = 2**20
FILE = StoredFile("disk", "ext4", 64 * MIB)


class Source:
    def __init__(self, folder, pieces):
        self.folder = folder
        self.pieces = pieces
        self.reads = 0
        self.reading = asyncio.Event()
        self.allowed = asyncio.Event()
        self.allowed.set()
        self.failure = None

    def local_path(self, file):
        return self.folder / file.id

    async def chunks(self, file):
        return [Chunk(offset, len(data), "digest") for offset, data in self.pieces.items()]

    async def read_chunk(self, chunk):
        self.reads += 1
        self.reading.set()
        await self.allowed.wait()
        if self.failure:
            raise self.failure
        return self.pieces[chunk.offset]


@pytest.fixture
def source(tmp_path):
    return Source(tmp_path / "files", {0: b"start", 9 * MIB: b"middle"})


@pytest.fixture
async def storage():
    async with aclosing(LocalBlockStorage()) as storage:
        yield storage


async def test_concurrent_callers_share_one_sparse_assembly(storage, source):
    (path,) = set(await asyncio.gather(*(storage.attach(FILE, source) for _ in range(20))))
    assert path.read_bytes() == (b"start".ljust(9 * MIB, b"\0") + b"middle").ljust(FILE.size, b"\0")
    assert path.stat().st_blocks * 512 < MIB
    assert source.reads == 2
    assert os.listdir(source.folder) == ["disk"]


async def test_a_file_that_is_there_is_attached_without_waiting(storage, source):
    path = await storage.attach(FILE, source)
    await storage.release(FILE)
    with pytest.raises(StopIteration) as finished:
        storage.attach(FILE, source).send(None)
    assert finished.value.value == path


async def test_a_caller_who_leaves_does_not_stop_the_others(storage, source):
    source.allowed.clear()
    first, second = (asyncio.create_task(storage.attach(FILE, source)) for _ in range(2))
    await source.reading.wait()
    first.cancel()
    assert not source.local_path(FILE).exists()
    source.allowed.set()
    assert (await second).stat().st_size == FILE.size


async def test_a_failure_leaves_nothing_and_is_not_remembered(storage, source):
    source.failure = CorruptDataError("wrong digest")
    with pytest.raises(CorruptDataError, match="wrong digest"):
        await storage.attach(FILE, source)
    assert os.listdir(source.folder) == []
    source.failure = None
    assert (await storage.attach(FILE, source)).exists()


async def test_what_a_crash_left_does_not_show_through_the_holes(storage, source):
    source.folder.mkdir()
    (source.folder / ".disk.draft").write_bytes(b"x" * 100)
    assert b"x" not in (await storage.attach(FILE, source)).read_bytes()


async def test_a_chunk_beyond_the_file_is_refused(storage, source):
    source.pieces[FILE.size - 1] = b"too long"
    with pytest.raises(CorruptDataError):
        await storage.attach(FILE, source)


async def test_a_full_disk_leaves_nothing(storage, small_disk):
    with pytest.raises(DiskFullError):
        await storage.attach(FILE, Source(small_disk, {0: b"x" * 2 * MIB}))
    assert os.listdir(small_disk) == []


async def test_closing_ends_an_assembly_and_leaves_nothing(storage, source):
    source.allowed.clear()
    caller = asyncio.create_task(storage.attach(FILE, source))
    await source.reading.wait()
    await storage.aclose()
    with pytest.raises(asyncio.CancelledError):
        await caller
    assert os.listdir(source.folder) == []
