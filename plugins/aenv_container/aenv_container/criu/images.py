"""Reads and changes CRIU's images: the files of a dump.

An image is a magic number, then protobuf messages, each after its size. Field numbers are those of
CRIU's images/*.proto.
"""

import mmap
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from aenv_container import clocks
from aenv_container.criu.areas import TABLE, AreaTable
from aenv_container.criu.protobuf import ProtoMessage, decode, encode
from aenv_container.seccomp import SYSINFO_FILTER
from aenv_core.host.cgroups import Cgroup

MAGIC_SIZE = 8
_SIZE = struct.Struct("=I")
_UID_MAP, _GID_MAP = 1, 2
_PAGES_ID, _ADDRESS, _PAGE_COUNT = 1, 1, 5
_VMAS, _START, _END, _STATUS = 14, 1, 2, 7
_READ_BY_CRIU = 1 << 3 | 1 << 13 | 1 << 15  # the vDSO, AIO rings and shadow stacks
_FILTERS, _CODE, _NEXT = 1, 1, 2
_WORTH_DROPPING = 1 << 20
_DUMPABLE, _CREDENTIALS, _PERMITTED = 15, (5, 10), 10
_CAP_BLOCK_SUSPEND = 36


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


class Pagemap:
    """Lists the runs of pages that one `pages-N.img` holds, in the order of their addresses."""

    def __init__(self, image: Path) -> None:
        self.head, *self.entries = read(image)
        self.pages = image.with_name(f"pages-{ProtoMessage(self.head).number(_PAGES_ID)}.img")

    def runs(self) -> list[tuple[int, int]]:
        """Each run's address, and its size in bytes."""
        runs = map(ProtoMessage, self.entries)
        return [(run.number(_ADDRESS), run.number(_PAGE_COUNT) * mmap.PAGESIZE) for run in runs]


def rewind_clocks(folder: Path, cgroup: Cgroup, pid: int) -> None:
    """Record the monotonic clocks as they were at the guest's freeze, and not at the dump."""
    for image in folder.glob("timens-*.img"):  # none, if the kernel has no time namespaces
        times = (encode(enumerate(divmod(ns, 10**9), 1)) for ns in clocks.at_freeze(cgroup, pid))
        _replace(image, encode(enumerate(times, 1)))


def drop_sysinfo_filter(folder: Path) -> None:
    """CRIU would restore this filter with no listener, so a restore loads it anew instead.

    The filter is each thread's oldest, and names the next filter, which here takes its place.
    """
    image = folder / "seccomp.img"
    filters = [each for _, each in decode(read(image)[0]) if isinstance(each, bytes)]
    for at, each in enumerate(map(ProtoMessage, filters)):
        if each.string(_CODE) == SYSINFO_FILTER:
            filters[at] = filters[each.number(_NEXT)]
    _replace(image, encode((_FILTERS, each) for each in filters))


def take_out_ids(folder: Path) -> bytes:
    """Have CRIU read the map of ids from the stage, where each restore has its own.

    All other images hold ids as the guest sees them. Returns what `mapped_ids` needs.
    """
    (image,) = (folder / name for name in os.listdir(folder) if name.startswith("userns-"))
    magic = image.read_bytes()[:MAGIC_SIZE]
    image.unlink()
    image.symlink_to("/tmp/ids.img")
    return magic


def mapped_ids(magic: bytes, ranges: Iterable[Sequence[int]]) -> bytes:
    """The image that maps the guest's ids to these host ids."""
    extents = [encode(enumerate(numbers, 1)) for numbers in ranges]
    entry = encode((field, extent) for field in (_UID_MAP, _GID_MAP) for extent in extents)
    return magic + _SIZE.pack(len(entry)) + entry


def protect_agent(folder: Path) -> None:
    """Keep the guest from tracing the restored agent by a capability, not by its dumpable flag.

    Restored memory belongs to the host's user namespace. With the flag off, CRIU could then not
    dump PID 1 again, and the agent's children could not write their own `oom_score_adj`. The
    capability does nothing in a user namespace, and no program that the agent runs gets it.
    """
    memory, core = folder / "mm-1.img", folder / "core-1.img"
    _replace(memory, read(memory)[0] + encode([(_DUMPABLE, 1)]))  # the last value counts
    _replace(core, _changed(read(core)[0], _CREDENTIALS, _with_extra_capability))


def _changed(message: bytes, path: Sequence[int], change: Callable[[bytes], bytes]) -> bytes:
    """`message`, with `change` applied to each part that the fields of `path` lead to."""
    if not path:
        return change(message)
    return encode(
        (field, _changed(value, path[1:], change))
        if field == path[0] and isinstance(value, bytes)
        else (field, value)
        for field, value in decode(message)
    )


def _with_extra_capability(credentials: bytes) -> bytes:
    fields = list(decode(credentials))
    _, upper_half = (at for at, (field, _) in enumerate(fields) if field == _PERMITTED)
    fields[upper_half] = _PERMITTED, 1 << _CAP_BLOCK_SUSPEND - 32
    return encode(fields)


def deleted_file_bytes(folder: Path) -> int:
    return sum(image.stat().st_size for image in folder.glob("ghost-file-*.img"))


def drop_pages(folder: Path) -> None:
    """Cut large images down to the pages that CRIU reads itself. Hard links keep the old data."""
    for name in AreaTable.of_folder(folder).used():
        (folder / name).unlink(missing_ok=True)
    (folder / TABLE).unlink(missing_ok=True)
    for image in list(folder.glob("pagemap-*.img")):
        pagemap = Pagemap(image)
        if pagemap.pages.stat().st_size < _WORTH_DROPPING:
            continue
        needed = _read_by_criu(image.with_name(image.name.replace("pagemap", "mm")))
        entries, data, offset = [pagemap.head], b"", 0
        with pagemap.pages.open("rb") as file:
            for entry, (start, size) in zip(pagemap.entries, pagemap.runs(), strict=True):
                if any(start < area.stop and area.start < start + size for area in needed):
                    entries.append(entry)
                    data += os.pread(file.fileno(), size, offset)
                offset += size
        listing = image.read_bytes()[:MAGIC_SIZE]
        listing += b"".join(_SIZE.pack(len(entry)) + entry for entry in entries)
        for path, content in ((image, listing), (pagemap.pages, data)):
            path.unlink()
            path.write_bytes(content)


def _read_by_criu(memory: Path) -> list[range]:
    """The mappings whose pages CRIU needs. Shared memory has no `memory` image, and has none."""
    fields = decode(read(memory)[0]) if memory.exists() else ()
    vmas = (ProtoMessage(vma) for field, vma in fields if field == _VMAS and isinstance(vma, bytes))
    return [
        range(v.number(_START), v.number(_END)) for v in vmas if v.number(_STATUS) & _READ_BY_CRIU
    ]
