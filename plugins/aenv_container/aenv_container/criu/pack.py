"""CRIU's many images as a few files: one for each large image of pages, and a pack of the rest.

The pack starts with a header and an index in JSON. Its members follow, each on a 4 KiB boundary.
"""

import io
import os
import platform
import secrets
import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, BinaryIO

from pydantic import BaseModel, StringConstraints, ValidationError

from aenv_container.criu.areas import AreaTable
from aenv_core.host.cgroups import hierarchies
from aenv_core.model.errors import CorruptDataError, UnsupportedError

PACK = "state"
_MAGIC = b"aenvcriu"
_PLAIN, _WITH_AREAS = 1, 2
"""The versions. A release that knows only the first would restore areas as zeros."""
_HEADER = struct.Struct("<8sIQII")  # magic, version, and the index's offset, size and CRC-32
_ALIGNMENT = 4096
_LARGE, _MAX_LARGE = 4 << 20, 16
_LARGE_FOR_AREAS = 1 << 20
"""Smaller, since only a file of its own can serve later saves too."""
_PIECE = 1 << 16

_Name = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class PackIndex(BaseModel):
    host: str
    """The architecture and cgroup version, which a restoring host must share."""
    has_tcp: bool
    id: str = ""
    area_bytes: int = 0
    """The size of the pages in the save's areas, which copies can share."""
    members: dict[_Name, tuple[int, int, int]] = {}
    """The offset, size and CRC-32 of each image in the pack."""
    large: dict[_Name, int] = {}
    """The size of each image that is a file of its own. Some may be an earlier save's."""
    room: int | None = None
    """The bytes that the guest could still allocate. The first release did not record this."""
    volumes: list[str] = []
    """`NAME/SUBPATH` of each mounted volume, in the order of their numbers in the images."""

    def sizes(self, prefix: str) -> list[int]:
        """The sizes of the images whose names start with `prefix`."""
        found = [size for name, (_, size, _) in self.members.items() if name.startswith(prefix)]
        return found + [size for name, size in self.large.items() if name.startswith(prefix)]

    @property
    def size(self) -> int:
        return sum(self.sizes(""))


def _host() -> str:
    return f"{platform.machine()} with cgroup v{1 if hierarchies().v1 else 2}"


def _copy(source: BinaryIO, destination: BinaryIO, size: int) -> int:
    """Copies up to `size` bytes, and returns their CRC-32."""
    checksum = 0
    while size and (piece := source.read(min(size, _PIECE))):
        destination.write(piece)
        checksum, size = zlib.crc32(piece, checksum), size - len(piece)
    return checksum


def pack(
    folder: Path,
    *,
    has_tcp: bool,
    room: int | None = None,
    volumes: Sequence[str] = (),
    earlier: Mapping[str, Path] | None = None,
) -> dict[str, str]:
    """Replace the images in the folder. Returns the format of each file that a restore needs.

    Those are the files in the folder, and the `earlier` ones that the table of areas refers to.
    """
    sizes = {entry.name: entry.stat().st_size for entry in os.scandir(folder)}
    used = AreaTable.of_folder(folder).used()
    least = {name: _LARGE_FOR_AREAS if name in used else _LARGE for name in sizes}
    pages = [name for name in sizes if name.startswith("pages-") and sizes[name] >= least[name]]
    large = sorted(pages, key=sizes.__getitem__)[-_MAX_LARGE:]
    index = PackIndex(host=_host(), has_tcp=has_tcp, room=room, volumes=list(volumes))
    index.large = {name: sizes.pop(name) for name in large}
    index.large |= {name: at.stat().st_size for name, at in (earlier or {}).items() if name in used}
    index.id, index.area_bytes = secrets.token_hex(12), sum(used.values())
    version = _WITH_AREAS if used else _PLAIN
    with open(folder / PACK, "xb") as file:
        offset = _ALIGNMENT
        for name, size in sorted(sizes.items()):
            file.seek(offset)
            with open(f"{folder}/{name}", "rb", buffering=0) as image:
                index.members[name] = offset, size, _copy(image, file, size)
            os.unlink(folder / name)
            offset += size + -size % _ALIGNMENT
        listing = index.model_dump_json().encode()
        file.seek(offset)
        file.write(listing + bytes(-len(listing) % _ALIGNMENT))
        file.seek(0)
        file.write(_HEADER.pack(_MAGIC, version, offset, len(listing), zlib.crc32(listing)))
    return {PACK: "criu-pack", **dict.fromkeys(index.large, "criu-pages")}


def _damaged(name: str, how: str) -> CorruptDataError:
    return CorruptDataError(f"the saved memory is damaged: its file {name} {how}")


def _open(files: Mapping[str, Path], name: str) -> BinaryIO:
    try:
        return open(files[name], "rb", buffering=0)
    except (KeyError, FileNotFoundError):
        raise _damaged(name, "is missing") from None


def _read_index(file: BinaryIO) -> PackIndex:
    header = file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, offset, size, checksum = _HEADER.unpack(header)
    if magic != _MAGIC or version not in (_PLAIN, _WITH_AREAS):
        raise _damaged(PACK, "is not in a format that this aenv knows")
    if offset + size > file.seek(0, os.SEEK_END):
        raise _damaged(PACK, "is cut short")
    file.seek(offset)
    listing = file.read(size)
    if zlib.crc32(listing) == checksum:
        with suppress(ValidationError):
            return PackIndex.model_validate_json(listing)
    raise _damaged(PACK, "has a bad index")


def read_index(files: Mapping[str, Path]) -> PackIndex:
    with _open(files, PACK) as file:
        return _read_index(file)


def _extract(file: BinaryIO, index: PackIndex, name: str, destination: BinaryIO) -> None:
    offset, size, checksum = index.members[name]
    file.seek(offset)
    if _copy(file, destination, size) != checksum:
        raise _damaged(PACK, "does not match its checksum")


def read_member(files: Mapping[str, Path], index: PackIndex, name: str) -> bytes:
    with _open(files, PACK) as file, io.BytesIO() as content:
        _extract(file, index, name, content)
        return content.getvalue()


def unpack(files: Mapping[str, Path], folder: Path) -> PackIndex:
    """Write the images, readable by all. Each large image is left empty, to be mounted over."""
    folder.chmod(0o755)
    with _open(files, PACK) as file:
        index = _read_index(file)
        if index.host != _host():
            raise UnsupportedError(f"memory saved on {index.host} cannot run on {_host()}")
        for name, size in index.large.items():
            with _open(files, name) as pages:
                if pages.seek(0, os.SEEK_END) < size:
                    raise _damaged(name, "is cut short")
            (folder / name).touch()
        for name in index.members:
            with open(f"{folder}/{name}", "xb", buffering=_PIECE) as image:
                os.fchmod(image.fileno(), 0o644)
                _extract(file, index, name, image)
    return index
