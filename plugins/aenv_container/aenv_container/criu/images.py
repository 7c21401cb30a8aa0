"""Changes to CRIU's images. Field numbers are those of its images/*.proto."""

import mmap
import struct
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from pathlib import Path

from aenv_container.criu.protobuf import Message, decode, encode

_MAGIC_SIZE = 8
_SIZE = struct.Struct("=I")
_UID_MAP, _GID_MAP = 1, 2
_PAGES_ID, _ADDRESS, _PAGE_COUNT = 1, 1, 5
_VMAS, _START, _END, _FLAGS = 14, 1, 2, 6
_WORTH_POPULATING = 1 << 20
_MOSTLY = 0.98


def _read(image: Path) -> list[bytes]:
    data, at, entries = image.read_bytes(), _MAGIC_SIZE, []
    while at < len(data):
        end = at + _SIZE.size + _SIZE.unpack_from(data, at)[0]
        entries.append(data[at + _SIZE.size : end])
        at = end
    return entries


def _replace(image: Path, entry: bytes) -> None:
    with image.open("r+b") as file:
        file.seek(_MAGIC_SIZE)
        file.write(_SIZE.pack(len(entry)) + entry)
        file.truncate()


def map_ids(folder: Path, ranges: Iterable[Sequence[int]]) -> None:
    """Give the guest other ids of the host's. All other images hold ids as the guest sees them."""
    extents = [encode(enumerate(numbers, 1)) for numbers in ranges]
    entry = encode((field, extent) for field in (_UID_MAP, _GID_MAP) for extent in extents)
    for image in folder.glob("userns-*.img"):
        _replace(image, entry)


def populate_full_mappings(folder: Path) -> None:
    """Have a restore make large, full mappings with MAP_POPULATE, and spare a fault for each page.

    The flag leaves no trace in the restored process.
    """
    for image in folder.glob("mm-*.img"):
        head, *runs = _read(image.with_name(image.name.replace("mm", "pagemap")))
        pages = folder / f"pages-{Message(head).number(_PAGES_ID)}.img"
        if pages.stat().st_size >= _WORTH_POPULATING:
            saved = [(r.number(_ADDRESS), r.number(_PAGE_COUNT)) for r in map(Message, runs)]
            fields = (
                (field, _populated(value, saved))
                if field == _VMAS and isinstance(value, bytes)
                else (field, value)
                for field, value in decode(_read(image)[0])
            )
            _replace(image, encode(fields))


def _populated(entry: bytes, saved: Sequence[tuple[int, int]]) -> bytes:
    """`saved` has the address and page count of each run of saved pages, in order."""
    vma = Message(entry)
    start, end, flags = vma.number(_START), vma.number(_END), vma.number(_FLAGS)
    if end - start < _WORTH_POPULATING or flags != mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS:
        return entry
    inside = saved[bisect_left(saved, (start,)) : bisect_left(saved, (end,))]
    size = sum(min(count * mmap.PAGESIZE, end - address) for address, count in inside)
    if size < _MOSTLY * (end - start):
        return entry
    return entry + encode([(_FLAGS, flags | mmap.MAP_POPULATE)])  # the last value counts
