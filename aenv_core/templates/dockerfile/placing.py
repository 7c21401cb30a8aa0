"""COPY and ADD in a guest."""

import asyncio
import itertools
import posixpath
import re
import stat
import time
from collections.abc import AsyncIterable, Sequence
from contextlib import aclosing
from pathlib import Path

from aenv_core.guest.client import Guest, archive_entry, once
from aenv_core.model.errors import DiskFullError, InvalidRequestError
from aenv_core.templates.copying import in_batches
from aenv_core.templates.dockerfile import entries
from aenv_core.templates.dockerfile.actions import (
    CopyFiles,
    CopyFrom,
    Destination,
    Inline,
    is_pattern,
)
from aenv_core.templates.dockerfile.context import Selection
from aenv_core.templates.steps import make_workdir

# What a pattern finds only in a running guest, and the `.` and `..` that `.*` fits there.
_NOT_MATCHED = re.compile(r"^/(dev|proc|sys)(/|$)|/\.\.?(/|$)")


async def copy_files(guest: Guest, action: CopyFiles, tar: Path | None, limit_mb: int) -> None:
    destination = action.destination
    owner, mode = destination.owner or "0:0", destination.mode

    def is_archive(source: Selection | Inline) -> bool:
        if not (action.unpacks and tar and isinstance(source, Selection)):
            return False
        return entries.is_archive(tar, source)

    archives = await asyncio.to_thread(lambda: list(map(is_archive, action.sources)))
    if tar:
        await asyncio.to_thread(_require_room, tar, action.sources, archives, limit_mb)
    names = [
        None if unpacks or (isinstance(source, Selection) and source.is_folder) else source.name
        for source, unpacks in zip(action.sources, archives, strict=True)
    ]
    paths = await _places(guest, destination, names)
    placed = zip(action.sources, paths, archives, strict=True)
    # Plain files that follow each other go in one stream, since a pattern may match thousands.
    for is_plain, run in itertools.groupby(placed, lambda p: type(p[0]) is Selection and not p[2]):
        plain = []
        for source, path, _ in run:
            if isinstance(source, Inline):
                await _unpack(guest, once(file_entry(path, source.content)), owner, mode)
            elif is_plain:
                plain.append((source, path))
            elif tar:
                archive = in_batches(entries.unpacked(tar, source, path))
                await _unpack(guest, archive, destination.owner, None)  # Docker keeps its modes
        if plain and tar:
            await _unpack(guest, in_batches(entries.copied(tar, plain)), owner, mode)


def _require_room(
    tar: Path, sources: Sequence[Selection | Inline], archives: Sequence[bool], limit_mb: int
) -> None:
    left = limit_mb << 20
    for source, unpacks in zip(sources, archives, strict=True):
        for size in entries.sizes(tar, source, unpacks) if isinstance(source, Selection) else ():
            if (left := left - size) < 0:
                raise DiskFullError(f"the files do not fit in a disk of {limit_mb} MB")


async def copy_from(origin: Guest, guest: Guest, action: CopyFrom, limit_mb: int) -> None:
    found: list[tuple[str, int]] = []
    for source in action.sources:
        matches = await origin.files.match(source)
        if is_pattern(source):
            matches = [match for match in matches if not _NOT_MATCHED.search(match[0])]
        elif not matches:
            raise InvalidRequestError(f"{source[:200]!r} does not exist in what --from names")
        found += matches
    names = [None if stat.S_ISDIR(mode) else posixpath.basename(path) for path, mode in found]
    places = await _places(guest, action.destination, names)
    renamed = [(path, place) for (path, _), place in zip(found, places, strict=True)]
    async with aclosing(origin.pack(renamed, limit_mb)) as archive:
        await _unpack(guest, archive, action.destination.owner, action.destination.mode)


def file_entry(path: str, text: str, mode: int = 0o644) -> bytes:
    content = text.encode()
    return archive_entry(path, stat.S_IFREG | mode, int(time.time()), len(content)) + content


async def _places(guest: Guest, destination: Destination, names: Sequence[str | None]) -> list[str]:
    """Where each file goes, by its name. None stands for a folder's contents."""
    path = destination.path
    existing = await guest.files.find(path)
    if existing and existing.symlink_target:
        path = posixpath.join(posixpath.dirname(path), existing.symlink_target)
    is_folder = destination.is_folder or bool(existing and stat.S_ISDIR(existing.mode))
    if names and names[0] and not is_folder:
        if len(names) > 1:  # Docker refuses it, or lets each replace the one before
            raise InvalidRequestError("several sources need a destination that ends with /")
        return [path]
    if names:
        await make_workdir(guest, path, destination.owner or "0:0")
    return [posixpath.join(path, name) if name else path for name in names]


async def _unpack(
    guest: Guest, archive: AsyncIterable[bytes], owner: str | None, mode: int | None
) -> None:
    await guest.files.unpack(
        archive, owner or "0:0", keep_owners=not owner, update_folders=True, mode=mode
    )
