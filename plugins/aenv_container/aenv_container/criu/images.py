"""Reads and changes CRIU's images. Field numbers are those of its images/*.proto."""

import mmap
import os
import struct
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from aenv_container.criu.protobuf import Message, decode, encode

MAGIC_SIZE = 8
_SIZE = struct.Struct("=I")
_UID_MAP, _GID_MAP = 1, 2
_PAGES_ID, _ADDRESS, _PAGE_COUNT = 1, 1, 5
_VMAS, _START, _END, _FLAGS, _STATUS = 14, 1, 2, 6, 7
_READ_BY_CRIU = 1 << 3 | 1 << 13 | 1 << 15  # the vDSO, AIO rings and shadow stacks
_WORTH_DROPPING = 1 << 20
_DUMPABLE, _CREDENTIALS, _PERMITTED = 15, (5, 10), 10
_CAP_BLOCK_SUSPEND = 36
_WORTH_POPULATING = 1 << 20
_MOSTLY = 0.98


def read(image: Path) -> list[bytes]:
    data, at, entries = image.read_bytes(), MAGIC_SIZE, []
    while at < len(data):
        end = at + _SIZE.size + _SIZE.unpack_from(data, at)[0]
        entries.append(data[at + _SIZE.size : end])
        at = end
    return entries


def _replace(image: Path, entry: bytes) -> None:
    with image.open("r+b") as file:
        file.seek(MAGIC_SIZE)
        file.write(_SIZE.pack(len(entry)) + entry)
        file.truncate()


def map_ids(folder: Path, ranges: Iterable[Sequence[int]]) -> None:
    """Give the guest other ids of the host's. All other images hold ids as the guest sees them."""
    extents = [encode(enumerate(numbers, 1)) for numbers in ranges]
    entry = encode((field, extent) for field in (_UID_MAP, _GID_MAP) for extent in extents)
    for image in folder.glob("userns-*.img"):
        _replace(image, entry)


def shield_agent(folder: Path) -> None:
    """Keep the guest from tracing the restored agent by a capability, not by its dumpable flag.

    Restored memory belongs to the host's user namespace. With the flag off, CRIU could then not
    dump PID 1 again, and the agent's children could not write their own `oom_score_adj`. The
    capability does nothing in a user namespace, and no program that the agent runs gets it.
    """
    memory, core = folder / "mm-1.img", folder / "core-1.img"
    _replace(memory, read(memory)[0] + encode([(_DUMPABLE, 1)]))  # the last value counts
    _replace(core, _changed(read(core)[0], _CREDENTIALS, _with_shield))


def _changed(message: bytes, path: Sequence[int], change: Callable[[bytes], bytes]) -> bytes:
    """With `change` applied to each message that the fields of `path` lead to."""
    if not path:
        return change(message)
    return encode(
        (field, _changed(value, path[1:], change))
        if field == path[0] and isinstance(value, bytes)
        else (field, value)
        for field, value in decode(message)
    )


def _with_shield(credentials: bytes) -> bytes:
    fields = list(decode(credentials))
    _, upper_half = (at for at, (field, _) in enumerate(fields) if field == _PERMITTED)
    fields[upper_half] = _PERMITTED, 1 << _CAP_BLOCK_SUSPEND - 32
    return encode(fields)


def deleted_file_bytes(folder: Path) -> int:
    return sum(image.stat().st_size for image in folder.glob("ghost-file-*.img"))


def drop_pages(folder: Path) -> None:
    """Of large images, keep only the pages that CRIU reads itself. Links to them stay whole."""
    for image in list(folder.glob("pagemap-*.img")):
        head, *runs = read(image)
        pages = folder / f"pages-{Message(head).number(_PAGES_ID)}.img"
        if pages.stat().st_size < _WORTH_DROPPING:
            continue
        needed = _read_by_criu(image.with_name(image.name.replace("pagemap", "mm")))
        entries, data, offset = [head], b"", 0
        with pages.open("rb") as file:
            for entry in runs:
                run = Message(entry)
                start, size = run.number(_ADDRESS), run.number(_PAGE_COUNT) * mmap.PAGESIZE
                if any(start < area.stop and area.start < start + size for area in needed):
                    entries.append(entry)
                    data += os.pread(file.fileno(), size, offset)
                offset += size
        listing = image.read_bytes()[:MAGIC_SIZE]
        listing += b"".join(_SIZE.pack(len(entry)) + entry for entry in entries)
        for path, content in ((image, listing), (pages, data)):
            path.unlink()
            path.write_bytes(content)


def _read_by_criu(memory: Path) -> list[range]:
    """Shared memory has no such image."""
    fields = decode(read(memory)[0]) if memory.exists() else ()
    vmas = (Message(vma) for field, vma in fields if field == _VMAS and isinstance(vma, bytes))
    return [
        range(v.number(_START), v.number(_END)) for v in vmas if v.number(_STATUS) & _READ_BY_CRIU
    ]


def populate_full_mappings(folder: Path) -> None:
    """Have a restore make large, full mappings with MAP_POPULATE, and spare a fault for each page.

    The flag leaves no trace in the restored process.
    """
    for image in folder.glob("mm-*.img"):
        head, *runs = read(image.with_name(image.name.replace("mm", "pagemap")))
        pages = folder / f"pages-{Message(head).number(_PAGES_ID)}.img"
        if pages.stat().st_size >= _WORTH_POPULATING:
            saved = [(r.number(_ADDRESS), r.number(_PAGE_COUNT)) for r in map(Message, runs)]
            _replace(image, _changed(read(image)[0], [_VMAS], partial(_populated, saved=saved)))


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
