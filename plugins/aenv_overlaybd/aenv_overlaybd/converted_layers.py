"""The layers that `convert` has made on this host, kept so that later images get the same blobs.

A file's name is its key and its SHA-256. A conversion has a shared lock on each file that it uses.
"""

import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from aenv_core.interfaces.images import Blob, MappedImage
from aenv_overlaybd.formats.annotations import annotations_for
from aenv_overlaybd.formats.image import FORMAT, ImageReader

_SHARE_OF_DISK = 0.1


@dataclass(frozen=True)
class ConvertedLayer:
    path: Path
    blob: Blob


class ConvertedLayers:
    """A layer that a method returns stays until `held` closes. All calls block."""

    def __init__(self, folder: Path, held: ExitStack) -> None:
        self._folder = folder
        self._held = held
        (folder / "locks").mkdir(parents=True, exist_ok=True)

    @contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """Of two conversions that need one layer, the second waits, and then finds the layer."""
        with (self._folder / "locks" / key[:2]).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def find(self, key: str) -> ConvertedLayer | None:
        for path in self._folder.glob(f"{key}.*"):
            with suppress(FileNotFoundError):
                if path.suffix == f".{self._hold(path)}":
                    os.utime(path)
                    return _layer(path)
                path.unlink()  # damaged, or cut short by a crash
        return None

    def keep(self, key: str, draft: Path) -> ConvertedLayer:
        """Call this during the key's turn."""
        self._trim(draft.stat().st_size)
        moved = self._folder / f"{key}.draft"
        with draft.open("rb") as source, moved.open("wb") as copy:
            fcntl.flock(copy, fcntl.LOCK_SH)
            shutil.copyfileobj(source, copy)
            copy.flush()
            return _layer(moved.rename(self._folder / f"{key}.{self._hold(moved)}"))

    def _hold(self, path: Path) -> str:
        """Returns the file's SHA-256."""
        file = self._held.enter_context(path.open("rb"))
        fcntl.flock(file, fcntl.LOCK_SH)
        return hashlib.file_digest(file, "sha256").hexdigest()

    def _trim(self, coming_bytes: int) -> None:
        """Deletes the longest unused layers."""
        files = {}
        for path in self._folder.glob("*.*"):
            with suppress(FileNotFoundError):
                files[path] = path.stat()
        limit = shutil.disk_usage(self._folder).total * _SHARE_OF_DISK
        excess = coming_bytes + sum(status.st_size for status in files.values()) - limit
        for path in sorted(files, key=lambda path: files[path].st_mtime):
            if excess <= 0:
                return
            with suppress(FileNotFoundError, BlockingIOError), path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()
                excess -= files[path].st_size


def _layer(path: Path) -> ConvertedLayer:
    digest, size = f"sha256:{path.suffix[1:]}", path.stat().st_size
    return ConvertedLayer(path, Blob(digest, size, annotations_for(digest, size)))


class _LocalRepository:
    registry = "localhost"

    def __init__(self, layers: Sequence[ConvertedLayer]) -> None:
        self._paths = {layer.blob.digest: layer.path for layer in layers}

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        with self._paths[blob.digest].open("rb", buffering=0) as file:
            return os.pread(file.fileno(), length, offset)


async def restore_disk(layers: Sequence[ConvertedLayer], disk: Path) -> None:
    """Writes the sparse disk that the layers add up to."""
    repository = _LocalRepository(layers)
    mapped = await FORMAT.map([layer.blob for layer in layers], repository)
    reader = ImageReader(MappedImage(mapped, repository))
    with disk.open("wb") as file:
        file.truncate(reader.size)
        number, data = None, b""
        for extent in sorted(reader.index.extents, key=lambda extent: extent.chunk):
            if extent.chunk != number:
                number, data = extent.chunk, await reader.read_chunk(extent.chunk)
            file.seek(extent.offset)
            file.write(data[extent.start : extent.start + extent.length])
