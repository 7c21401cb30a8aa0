import random

from aenv_core.builtin.filesystem.backend import FilesystemStore
from aenv_core.model.snapshot import StoredFile
from aenv_core.snapshots.chunks import CHUNK_SIZE, ChunkedFiles


async def test_holes_zeros_and_repeats_are_not_stored(tmp_path):
    store = FilesystemStore(tmp_path / "store")
    await store.prepare()
    source = ChunkedFiles(store, tmp_path)
    block, tail = random.Random(1).randbytes(CHUNK_SIZE), b"tail"
    file = StoredFile("disk", "ext4", 1000 * CHUNK_SIZE + len(tail))
    with source.local_path(file).open("wb") as disk:
        disk.write(block + bytes(CHUNK_SIZE) + block)
        disk.seek(1000 * CHUNK_SIZE)
        disk.write(tail)

    assert not await source.is_published(file)
    await source.publish(file)
    stored = {chunk.offset: await source.read_chunk(chunk) for chunk in await source.chunks(file)}
    assert stored == {0: block, 2 * CHUNK_SIZE: block, 1000 * CHUNK_SIZE: tail}
    assert len([key async for key in store.keys("chunks/")]) == 2
