"""Keeps each blob as a file, at its key's path under one folder."""

import errno
import os
import re
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from aenv_core.disk_threads import DiskThreads
from aenv_core.durable import make_folder, sync, write_file
from aenv_core.host.retries import retry_blocking
from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import ConflictError, InvalidRequestError, NotFoundError, SetupError
from aenv_core.settings.values import Folder

T = TypeVar("T")

# No part starts with a dot, which rules out `..` and keeps the drafts' folder apart.
_PART = r"[!-\-0-~][!-.0-~]{0,254}"
_KEY = re.compile(rf"{_PART}(?:/{_PART})*")
_MAX_KEY_LENGTH = 1024
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
# Another node may still be writing a newer draft.
_ABANDONED_DRAFT_SECONDS = 24 * 3600
_THREADS = 8


class FilesystemSettings(BaseModel):
    path: Folder | None = None


class FilesystemStore:
    """With `is_shared`, other processes may use the folder at the same time."""

    def __init__(self, root: Path, *, is_shared: bool = True) -> None:
        self._root = root
        self._is_shared = is_shared
        self._drafts = root / ".drafts"
        self._disk = DiskThreads("the snapshot store", _THREADS)
        self._synced_folders: set[Path] = set()

    async def prepare(self) -> None:
        try:
            await self._disk.run(self._prepare)
        except OSError as error:
            raise SetupError(
                f"cannot keep snapshots in {self._root}: {error.strerror}; "
                "set plugins.filesystem.path to a writable folder"
            ) from error

    async def put(self, key: str, data: bytes) -> None:
        try:
            await self._at(self._path(key), partial(self._write, data))
        except (FileExistsError, NotADirectoryError, IsADirectoryError) as error:
            raise ConflictError(f"the key {key} lies above or below another blob's") from error

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        if offset < 0 or (length or 0) < 0:
            raise InvalidRequestError(f"a range of {key} cannot have a negative offset or length")
        try:
            return await self._at(self._path(key), partial(_read, offset, length))
        except _ABSENT:
            raise NotFoundError(f"the snapshot store has no blob {key}") from None

    async def exists(self, key: str) -> bool:
        return await self._at(self._path(key), Path.is_file)

    async def delete(self, key: str) -> None:
        # Empty folders stay, since another node may be about to write into one.
        with suppress(*_ABSENT):
            await self._at(self._path(key), _remove)

    async def keys(self, prefix: str) -> AsyncIterator[str]:
        folder, slash, _ = prefix.rpartition("/")
        if slash:
            self._path(folder)
        pending = [folder + slash]
        while pending:
            name = pending.pop()
            if name and not name.endswith("/"):
                yield name
                continue
            entries = await self._at(self._root / name, _entries)
            found = (name + entry for entry in entries)
            pending += sorted((key for key in found if key.startswith(prefix)), reverse=True)

    async def aclose(self) -> None:
        await self._disk.aclose()

    def _path(self, key: str) -> Path:
        if len(key) > _MAX_KEY_LENGTH or not _KEY.fullmatch(key):
            raise InvalidRequestError(f"{key[:_MAX_KEY_LENGTH]!r} is not a valid key for a blob")
        return self._root / key

    async def _at(self, path: Path, work: Callable[[Path], T]) -> T:
        def afresh() -> T:
            _refresh(path.parent)
            return work(path)

        return await self._disk.run(lambda: retry_blocking(afresh, [0], _is_stale))

    def _prepare(self) -> None:
        make_folder(self._root, 0o700)
        make_folder(self._drafts)
        for draft in self._drafts.iterdir():
            with suppress(FileNotFoundError):
                age = time.time() - draft.stat().st_mtime
                if age > _ABANDONED_DRAFT_SECONDS or not self._is_shared:
                    draft.unlink()

    def _write(self, data: bytes, path: Path) -> None:
        self._make_folder(path.parent)
        if path.is_file():
            sync(path.parent)  # The blob's first writer may not have got this far yet.
            return
        if path.is_dir():
            raise IsADirectoryError(path)
        write_file(path, data, replace=False, mode=0o666, scratch=self._drafts)

    def _make_folder(self, folder: Path) -> None:
        """Never makes the root, which is missing while a share is not mounted."""
        if folder == self._root or (folder in self._synced_folders and folder.is_dir()):
            return
        self._make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)  # Also if another node made the folder: that node may have died since.
        self._synced_folders.add(folder)


def _is_stale(error: Exception) -> bool:
    """NFS gives this error for a file that another node has just deleted."""
    return isinstance(error, OSError) and error.errno == errno.ESTALE


def _refresh(folder: Path) -> None:
    """An NFS client remembers for up to a minute which names exist, unless the folder is opened."""
    try:
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
    except FileNotFoundError:
        _refresh(folder.parent)
    except OSError:
        pass  # the work itself says what is wrong


def _read(offset: int, length: int | None, path: Path) -> bytes:
    with path.open("rb") as file:
        rest = os.fstat(file.fileno()).st_size - offset
        if rest <= 0:
            return b""
        file.seek(offset)
        return file.read(rest if length is None else min(length, rest))


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    sync(path.parent)  # Another node may have unlinked it, and not got this far yet.


def _entries(folder: Path) -> list[str]:
    """Names in a folder, those of folders with a final slash."""
    try:
        with os.scandir(folder) as entries:
            return [
                entry.name + ("/" if entry.is_dir() else "")
                for entry in entries
                if _KEY.fullmatch(entry.name)
            ]
    except _ABSENT:
        return []


@asynccontextmanager
async def _open(settings: FilesystemSettings, host: Host) -> AsyncIterator[SnapshotStore]:
    is_shared = bool(settings.path) or not host.worker.is_main
    store = FilesystemStore(settings.path or host.home / "store", is_shared=is_shared)
    async with aclosing(store):
        await store.prepare()
        yield store


PROVIDER = Provider(api_version=1, settings=FilesystemSettings, open=_open)
