"""Tells the SQLite in a restored process its files' new device numbers.

The kernel gives each mount a number of its own, so a copy's files get new numbers. SQLite keeps
one process's connections apart through a record for each file, which it finds by device and inode.
Uncorrected, a connection opened after the restore would write beside the earlier ones, and rows
would be lost.

That record (`unixInodeInfo` in its os_unix.c) starts with the two numbers. Each open file
(`unixFile`) has the record's address, and then its descriptor. Only a match of both is changed.
"""

import json
import os
import stat
import struct
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from aenv_container.criu.pages import DumpedMemory
from aenv_container.processes import namespace_pids
from aenv_core.host.cgroups import Cgroup

_NAME = "sqlite.json"
_HEADER = b"SQLite format 3\0"
_SMALLEST_PAGE = 512
_FILE_ID, _POINTER = struct.Struct("=QQ"), struct.Struct("=Q")
# Each file and match costs a search of the process's memory. Copies of `struct stat` match too.
_MAX_FILES, _MAX_MATCHES = 256, 32


def _may_be_database(link: str, about: os.stat_result) -> bool:
    if not stat.S_ISREG(about.st_mode) or about.st_size % _SMALLEST_PAGE:
        return False
    if not about.st_size:  # a new database is empty until its first commit
        return bool(os.lstat(link).st_mode & 0o600 == 0o600 and about.st_nlink)
    if "LEASE" in Path(link.replace("/fd/", "/fdinfo/")).read_text():  # opening breaks a lease
        return False
    with open(os.open(link, os.O_RDONLY | os.O_NONBLOCK | os.O_NOATIME), "rb", 0) as file:
        return file.read(len(_HEADER)) == _HEADER


def _databases(pid: int) -> dict[bytes, list[int]]:
    """A process's descriptors of each database, by the file's device and inode."""
    found: dict[bytes, list[int]] = {}
    for name in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            if _may_be_database(link := f"/proc/{pid}/fd/{name}", about := os.stat(link)):
                found.setdefault(_FILE_ID.pack(about.st_dev, about.st_ino), []).append(int(name))
    return found


def _records(
    pages: DumpedMemory, file_id: bytes, descriptors: Collection[int]
) -> Iterator[tuple[int, int]]:
    """Each record's address, and a descriptor of its file. A program can hold several SQLites."""
    for address in islice(pages.find(file_id), _MAX_MATCHES):
        for holder in islice(pages.find(_POINTER.pack(address)), _MAX_MATCHES):
            if (descriptor := pages.int_at(holder + _POINTER.size)) in descriptors:
                yield address, descriptor
                break


def note_records(cgroup: Cgroup, folder: Path, earlier: Mapping[str, Path]) -> None:
    """List the records of a guest that has been dumped to `folder`, and is still frozen."""
    found = []
    for pid in cgroup.processes():
        with suppress(FileNotFoundError), ExitStack() as held:  # a zombie has no memory
            if not (databases := _databases(pid)):
                continue
            pages = DumpedMemory(folder, earlier, own := namespace_pids(pid)[-1], held)
            for file_id, descriptors in islice(databases.items(), _MAX_FILES):
                found += [(own, *each) for each in _records(pages, file_id, descriptors)]
    if found:
        (folder / _NAME).write_text(json.dumps(found))


def correct_records(cgroup: Cgroup, folder: Path) -> None:
    """Rewrite the records of a guest that is restored from `folder`, and does not run yet."""
    if not (folder / _NAME).exists():
        return
    pids, depth = {}, len(namespace_pids("self"))
    for pid in cgroup.processes():
        with suppress(OSError):  # a helper of CRIU's has just ended
            if len(each := namespace_pids(pid)) > depth:  # CRIU itself is in the cgroup too
                pids[each[-1]] = pid
    for own, address, descriptor in json.loads((folder / _NAME).read_text()):
        about = os.stat(f"/proc/{pids[own]}/fd/{descriptor}")
        with open(f"/proc/{pids[own]}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), _FILE_ID.pack(about.st_dev, about.st_ino), address)
