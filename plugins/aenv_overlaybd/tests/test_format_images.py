"""Which images are recognised, what mapping one costs, and how its chunks are named."""

import random
import re
from dataclasses import replace

import pytest

from aenv_core.interfaces.images import Blob, MappedImage
from aenv_core.model.errors import ImageError
from aenv_overlaybd.formats.image import FORMAT, ImageReader
from tests.support.overlaybd import MemoryRepository, layer_blob, read_disk

NOTE = "containerd.io/snapshot/overlaybd/"
SUPERBLOCK = (bytes(1080) + b"\x53\xef").ljust(4096, b"\0")
PLAIN = Blob("sha256:" + "0" * 64, 1)


def noted(blob, name, value):
    return replace(blob, annotations={**blob.annotations, NOTE + name: value})


NATIVE = noted(PLAIN, "blob-digest", PLAIN.digest)


def test_only_marked_layers_are_recognised():
    assert FORMAT.recognises([NATIVE, noted(NATIVE, "blob-fs-type", "ext4;noatime")])
    assert not FORMAT.recognises([PLAIN])
    assert not FORMAT.recognises([])


@pytest.mark.parametrize(
    ("top", "message"),
    [
        (noted(NATIVE, "turbo-oci/target-digest", PLAIN.digest), "turboOCI"),
        (noted(NATIVE, "fastoci/target-digest", PLAIN.digest), "turboOCI"),
        (noted(NATIVE, "version", "0.1.0-turbo.ociv1"), "turboOCI"),
        (noted(NATIVE, "blob-fs-type", "erofs"), "'erofs', and only ext4"),
        (PLAIN, "mixes"),
    ],
)
def test_other_kinds_are_refused_by_name(top, message):
    with pytest.raises(ImageError, match=message):
        FORMAT.recognises([NATIVE, top])


@pytest.mark.parametrize("writes", [[], [(0, b"XFSB" * 1024)]])
async def test_a_disk_without_ext4_is_refused(writes):
    repository = MemoryRepository(layer_blob(writes, 1 << 20))
    with pytest.raises(ImageError, match="no ext4"):
        await FORMAT.map(repository.blobs, repository)


async def test_a_trace_layer_is_not_read():
    repository = MemoryRepository(layer_blob([(0, SUPERBLOCK)], 4096))
    layers = [*repository.blobs, noted(NATIVE, "acceleration-layer", "yes")]
    reader = ImageReader(MappedImage(await FORMAT.map(layers, repository), repository))
    assert await read_disk(reader) == SUPERBLOCK


async def test_mapping_takes_three_reads_and_a_chunk_takes_one():
    data = SUPERBLOCK + random.Random(0).randbytes(16 << 20)
    repository = MemoryRepository(layer_blob([(0, data)], len(data)))
    stored = await FORMAT.map(repository.blobs, repository)
    assert len(repository.reads) == 3
    assert sum(length for _, length in repository.reads) < 300 << 10
    assert len(stored) < 4096
    repository.reads.clear()
    await ImageReader(MappedImage(stored, repository)).read_chunk(7)
    [(_, length)] = repository.reads
    assert length < 260 << 10


async def names(repository):
    return {chunk.name for chunk in (await repository.open()).index.chunks}


async def test_images_share_the_chunks_of_a_common_layer():
    base = layer_blob([(0, b"a" * (1 << 20))], 2 << 20)
    alone = await names(MemoryRepository(base))
    stacked = await names(MemoryRepository(base, layer_blob([(512, b"b" * 512)], 2 << 20)))
    assert alone < stacked
    assert all(re.fullmatch("[0-9a-f-]{1,64}", name) for name in stacked)


async def test_claiming_a_digest_does_not_give_its_chunk_names():
    blob = layer_blob([(0, b"a" * 8192)], 8192)
    honest, liar = MemoryRepository(blob), MemoryRepository(blob)
    liar.content[liar.blobs[0].digest] = layer_blob([(0, b"ab" * 4096)], 8192)
    assert not await names(honest) & await names(liar)
    assert not await names(honest) & await names(MemoryRepository(blob, registry="other.test"))
