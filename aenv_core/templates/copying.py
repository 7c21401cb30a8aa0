"""COPY: where each file of an uploaded tar goes, by Docker's rules."""

import asyncio
import posixpath
import stat
import tarfile
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath

from aenv_core.guest.client import Guest, archive_entry
from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.recipe import Copy

_BATCH = 256 << 10


def _clean(name: str) -> PurePosixPath:
    """Relative to the context, and unable to leave it."""
    return PurePosixPath(posixpath.normpath(f"/{name}").lstrip("/"))


def plan_copy(
    is_folder: Mapping[PurePosixPath, bool], source: str, destination: str, into_folder: bool
) -> dict[PurePosixPath, str]:
    """A matched folder gives its contents, and a matched file itself.

    The client has expanded a glob already, so its matches are the archive's topmost entries.
    """
    named = _clean(source)
    roots: Collection[PurePosixPath]
    if any(name.is_relative_to(named) for name in is_folder):
        roots = {named}
    elif set(source) & set("*?[{"):
        roots = {name for name in is_folder if not any(up in is_folder for up in name.parents)}
    else:
        roots = ()
    if not roots:
        raise InvalidRequestError(f"the upload holds nothing that matches {source!r}")
    plan = {}
    for name, folder in is_folder.items():
        root = next((up for up in (name, *name.parents) if up in roots), None)
        if root is None:
            continue
        if name != root or folder:
            plan[name] = str(destination / name.relative_to(root))
        elif into_folder or len(roots) > 1:
            plan[name] = posixpath.join(destination, name.name)
        else:
            plan[name] = destination
    return plan


def _entries(tar: Path, step: Copy, destination: str, into_folder: bool) -> Iterator[bytes]:
    with tarfile.open(tar) as archive:
        members = {_clean(member.name): member for member in archive}
        is_folder = {name: member.isdir() for name, member in members.items()}
        plan = plan_copy(is_folder, step.source, destination, into_folder)
        for name, path in plan.items():
            member = members[name]
            mode = (member.mode if step.mode is None else step.mode) & 0o7777
            modified = min(max(int(member.mtime), 0), 1 << 33)
            if member.isdir():
                yield archive_entry(path, stat.S_IFDIR | mode, modified)
            elif member.issym():
                yield archive_entry(path, stat.S_IFLNK, modified, target=member.linkname)
            elif member.islnk() and (linked := plan.get(_clean(member.linkname))):
                if linked != path:
                    yield archive_entry(path, 0, modified, target=linked)
            elif member.isreg() and (content := archive.extractfile(member)):
                yield archive_entry(path, stat.S_IFREG | mode, modified, member.size)
                while data := content.read(_BATCH):
                    yield data
            else:
                raise InvalidRequestError(f"{member.name!r} is not a file, a folder or a link")


def _batch(entries: Iterator[bytes]) -> bytes:
    batch = bytearray()
    while len(batch) < _BATCH and (data := next(entries, None)):
        batch += data
    return bytes(batch)


async def in_batches(entries: Iterator[bytes]) -> AsyncIterator[bytes]:
    """Reads them in a thread."""
    while batch := await asyncio.to_thread(_batch, entries):
        yield batch


async def copy_into(guest: Guest, tar: Path, step: Copy, workdir: str, owner: str) -> None:
    destination = posixpath.normpath(posixpath.join(workdir, step.destination))
    existing = await guest.files.find(destination)
    into_folder = posixpath.basename(step.destination) in ("", ".", "..") or bool(
        existing and stat.S_ISDIR(existing.mode)
    )
    await guest.files.unpack(in_batches(_entries(tar, step, destination, into_folder)), owner)
