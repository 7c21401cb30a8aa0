"""Manifests that registries have sent, by repository and digest.

Docker Hub counts each GET of a manifest as a pull, and no HEAD. A repository is given only what it
has sent itself, so that no registry can claim the digest of another's private image.
"""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aenv_core.images.digests import digest_of
from aenv_core.images.scratch import locked_blocking

MAX_MANIFESTS, MAX_BYTES = 10_000, 256 << 20


class ManifestCache:
    """A folder of manifests for each repository. All methods but `first_lookup_alone` block."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lookups: dict[tuple[str, str], asyncio.Event] = {}
        self._room = 0, 0
        """How many more manifests and bytes fit, so that the folder is seldom searched."""

    @asynccontextmanager
    async def first_lookup_alone(self, repository: str, version: str) -> AsyncIterator[None]:
        """Holds back concurrent look-ups until the first ends, so that they find its manifest."""
        key = repository, version
        if first := self._lookups.get(key):
            await first.wait()
            yield
            return
        self._lookups[key] = asyncio.Event()
        try:
            yield
        finally:
            self._lookups.pop(key).set()

    def has_any(self, repository: str) -> bool:
        return self._folder_of(repository).is_dir()

    def find(self, repository: str, digest: str) -> bytes | None:
        path = self._folder_of(repository) / digest
        with suppress(FileNotFoundError):
            if digest_of(data := path.read_bytes()) == digest:
                os.utime(path)
                return data
        return None

    def keep(self, repository: str, data: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked_blocking(self._folder):
            (folder := self._folder_of(repository)).mkdir(exist_ok=True)
            (folder / digest_of(data)).write_bytes(data)  # `find` ignores a torn file
            self._room = self._room[0] - 1, self._room[1] - len(data)
            if min(self._room) < 0:
                self._drop_least_used()

    def _folder_of(self, repository: str) -> Path:
        return self._folder / hashlib.sha256(repository.encode()).hexdigest()

    def _drop_least_used(self) -> None:
        files = {path: path.stat() for path in self._folder.glob("*/*")}
        newest_first = sorted(files, key=lambda path: files[path].st_mtime_ns, reverse=True)
        most, most_bytes = (limit - limit // 10 for limit in (MAX_MANIFESTS, MAX_BYTES))
        total = 0
        for count, path in enumerate(newest_first, 1):
            total += files[path].st_size
            if count <= most and total <= most_bytes:
                self._room = MAX_MANIFESTS - count, MAX_BYTES - total
                continue
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()
