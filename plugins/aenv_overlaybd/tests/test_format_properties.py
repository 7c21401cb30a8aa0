"""Whatever is written and stacked reads back as a plain array of bytes would."""

import asyncio
import io
import random
import tarfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aenv_core.model.errors import DiskFullError
from aenv_overlaybd.convert import pack_disk
from aenv_overlaybd.formats import wrapper, zfile
from aenv_overlaybd.formats.lsmt import Mapping
from aenv_overlaybd.formats.stacking import stack
from aenv_overlaybd.formats.zfile import Algorithm, Packing
from tests.support.overlaybd import MemoryRepository, layer_blob, read_disk

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
packings = st.builds(
    Packing, st.sampled_from(Algorithm), st.sampled_from(zfile.BLOCK_SIZES), st.booleans()
)
sectors = st.integers(0, 9) | st.integers(500, 1100)
# A gap, a length, and what fills it.
runs = st.lists(
    st.tuples(sectors, sectors, st.sampled_from(["noise", "text", "zeros"])), max_size=5
)
layers = st.lists(
    st.tuples(runs, sectors, st.none() | packings, st.booleans()), min_size=1, max_size=4
)


@settings(seeded, max_examples=50)
@given(layers, st.integers(0, 1000))
def test_stacked_layers_read_as_their_writes_in_order(layers, seed):
    rng, expected, blobs = random.Random(seed), bytearray(6 << 20), []
    disk_size = 0
    for runs, spare, packing, tar in layers:
        writes, end = [], 0
        for gap, count, kind in runs:
            offset, length = end + gap * 512, count * 512
            data = rng.randbytes(length) if kind == "noise" else rng.randbytes(8) * (length // 8)
            writes.append((offset, length if kind == "zeros" else data))
            end = offset + length
            expected[offset:end] = bytes(length) if kind == "zeros" else data
        size = end + spare * 512
        disk_size = size or disk_size
        blobs.append(layer_blob(writes, size, packing, tar=tar))

    async def read():
        return await read_disk(await MemoryRepository(*blobs).open())

    is_equal = asyncio.run(read()) == expected[:disk_size]  # Spares pytest a huge comparison.
    assert is_equal


@settings(seeded, max_examples=200)
@given(
    st.lists(
        st.lists(st.tuples(st.integers(0, 6), st.integers(1, 12), st.booleans()), max_size=6),
        max_size=5,
    ),
    st.integers(0, 80),
)
def test_each_byte_comes_from_the_newest_layer_that_has_it(shapes, size):
    layers, expected = [], {}
    for number, shape in enumerate(shapes):
        layers.append([])
        end = 0
        for gap, length, is_zeroed in shape:
            offset, end = end + gap, end + gap + length
            layers[-1].append(Mapping(offset, length, None if is_zeroed else 7 * offset))
            for n in range(length):
                expected[offset + n] = None if is_zeroed else (number, 7 * offset + n)
    segments = stack(layers, size)
    found = [(s.offset + n, (s.layer, s.position + n)) for s in segments for n in range(s.length)]
    assert found == sorted((at, place) for at, place in expected.items() if place and at < size)
    assert all(segment.length > 0 for segment in segments)


@seeded
@given(st.lists(st.binary(max_size=40) | st.integers(0, 70_000).map(bytes), max_size=5), packings)
def test_a_zfile_holds_any_bytes(pieces, packing):
    file = b"".join(zfile.encode(pieces, packing))
    zfile.check_header(file[:512])
    trailer = zfile.parse_trailer(file[-512:], len(file))
    table = file[trailer.table_offset : -512]
    zfile.check_table(table, trailer)
    lengths = zfile.lengths_of(table)
    assert zfile.decode(file[512:], lengths, trailer.packing, trailer.length) == b"".join(pieces)


@seeded
@given(st.integers(0, 1 << 40))
def test_a_tar_header_holds_any_length(length):
    head = wrapper.header(length)
    assert wrapper.find_member(head, 1 << 41) == (len(head), length) == (1536, length)


def test_a_layer_is_a_tar_that_others_can_read():
    writes = [(512, b"a" * 1024)]
    with tarfile.open(fileobj=io.BytesIO(layer_blob(writes, 4096))) as tar:
        assert tar.getnames() == ["overlaybd.commit"]
        assert tar.extractfile("overlaybd.commit").read() == layer_blob(writes, 4096, tar=False)


async def test_runs_longer_than_one_mapping_are_split():
    data = random.Random(1).randbytes(20 << 20)
    lower = layer_blob([(0, data)], len(data), None)
    upper = layer_blob([(512, 17 << 20)], len(data))
    disk = await read_disk(await MemoryRepository(lower, upper).open())
    is_equal = disk == data[:512] + bytes(17 << 20) + data[512 + (17 << 20) :]
    assert is_equal


async def test_packing_a_disk_leaves_out_holes_and_zeros(tmp_path):
    disk, layer = tmp_path / "disk", tmp_path / "layer"
    with disk.open("wb") as file:
        for offset, data in [(5, b"a"), (9000, b"b"), (1 << 20, bytes(2 << 20)), (4 << 20, b"c")]:
            file.seek(offset)
            file.write(data)
        file.truncate((4 << 20) + 4096)
    pack_disk(disk, layer, Algorithm.ZSTD)
    reader = await MemoryRepository(layer.read_bytes()).open()
    assert sum(extent.length for extent in reader.index.extents) < 64 << 10
    is_equal = await read_disk(reader) == disk.read_bytes()
    assert is_equal


def test_packing_says_which_disk_is_full(tmp_path):
    (disk := tmp_path / "disk").write_bytes(b"a" * 4096)
    with pytest.raises(DiskFullError, match=r"/dev/full.*TMPDIR"):
        pack_disk(disk, Path("/dev/full"), Algorithm.LZ4)
