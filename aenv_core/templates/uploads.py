"""The tar files that COPY steps read. A client uploads one again if it has been collected."""

import asyncio
import errno
import hashlib
import os
import re
import shutil
import tarfile
import threading
import time
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from pathlib import Path

from aenv_core.durable import sync
from aenv_core.ids import new_id
from aenv_core.images.tarstream import StrictTarInfo
from aenv_core.model.errors import DiskFullError, InvalidRequestError, NotFoundError

_DIGEST = re.compile(r"[0-9a-f]{16,128}")
_MAX_MEMBERS = 2_000_000
_KEPT_SECONDS = 24 * 3600
_COLLECT_SECONDS = 3600


def _check_tar(path: Path) -> None:
    """A damaged one would fail every later build of the same files."""
    try:
        with tarfile.open(path, tarinfo=StrictTarInfo) as archive:
            for count, _ in enumerate(archive):
                if count >= _MAX_MEMBERS:
                    raise InvalidRequestError(f"the upload holds over {_MAX_MEMBERS} files")
            assert archive.fileobj
            while archive.fileobj.read(1 << 20):  # gzip's checksum is at the very end
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InvalidRequestError(f"the upload is not a whole tar file: {cause}") from None


class Uploads:
    def __init__(self, folder: Path, max_mb: int) -> None:
        self._folder = folder
        self._drafts = folder / "drafts"
        self._max_mb = max_mb
        self._collecting = threading.Lock()

    def open(self) -> None:
        shutil.rmtree(self._drafts, ignore_errors=True)
        self._drafts.mkdir(parents=True)

    def path(self, owner: str, upload: str) -> Path:
        if not _DIGEST.fullmatch(upload):
            raise InvalidRequestError(f"{upload[:80]!r} is not a digest in lower-case hex")
        return self._folder / hashlib.sha256(f"{owner}\0{upload}".encode()).hexdigest()

    def use(self, owner: str, upload: str) -> bool:
        """Says if it is there. If so, it is kept for another day."""
        with self._collecting, suppress(FileNotFoundError):
            os.utime(self.path(owner, upload))
            return True
        return False

    def collect(self) -> None:
        for path in self._folder.iterdir():
            with self._collecting, suppress(OSError):
                if path.is_file() and path.stat().st_mtime < time.time() - _KEPT_SECONDS:
                    path.unlink()

    async def keep_collecting(self) -> None:
        while True:
            await asyncio.to_thread(self.collect)
            await asyncio.sleep(_COLLECT_SECONDS)

    async def read(self, owner: str, upload: str) -> AsyncIterator[bytes]:
        try:
            file = await asyncio.to_thread(self.path(owner, upload).open, "rb")
        except FileNotFoundError:
            raise NotFoundError(f"the upload {upload} has gone: send it again") from None
        with file:
            while chunk := await asyncio.to_thread(file.read, 1 << 20):
                yield chunk

    async def put(self, owner: str, upload: str, tar: AsyncIterable[bytes]) -> None:
        path, draft = self.path(owner, upload), self._drafts / new_id()
        size = 0
        try:
            with await asyncio.to_thread(draft.open, "wb") as file:
                async for chunk in tar:
                    size += len(chunk)
                    if size > self._max_mb << 20:
                        raise InvalidRequestError(
                            f"the upload exceeds templates.max_upload_mb ({self._max_mb})"
                        )
                    await asyncio.to_thread(file.write, chunk)
            await asyncio.to_thread(_check_tar, draft)
            await asyncio.to_thread(sync, draft)
            await asyncio.to_thread(draft.replace, path)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                raise DiskFullError("the host's disk has no space left for the upload") from error
            raise
        finally:
            await asyncio.to_thread(draft.unlink, missing_ok=True)
