"""Reads ranges of a repository's blobs."""

import asyncio
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import httpx

from aenv_core.flights import Flights
from aenv_core.host.tasks import to_completion
from aenv_core.images.digests import short
from aenv_core.images.failures import about, explained
from aenv_core.images.registry import Client, Remote
from aenv_core.interfaces.images import Blob
from aenv_core.model.errors import CorruptDataError

# A guest waits for each range, so a registry that trickles counts as silent.
_SLOWEST_BYTES_PER_SECOND = 64 << 10

logger = logging.getLogger(__name__)


class Ranges:
    def __init__(self, remote: Remote, client: Client, spool: Path, files: AsyncExitStack) -> None:
        self.registry = remote.reference.registry
        self._name = remote.reference.name
        self._seconds = remote.settings.timeout_seconds
        self._client = client
        self._spool = spool
        self._files = files
        self._downloads: Flights[BinaryIO] = Flights()
        self._whole: dict[str, BinaryIO] = {}

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        if not length:
            return b""
        action = f"read layer {short(blob.digest)} of {self._name}"
        with explained(action), about(f"cannot {action}"):
            if blob.digest not in self._whole and blob.digest not in self._downloads:
                data = await self._client.retry(partial(self._ask, blob, offset, length))
                if data is not None:
                    return data
            file = await self._downloads.join(blob.digest, partial(self._download, blob))
            return await to_completion(asyncio.to_thread(os.pread, file.fileno(), length, offset))

    async def _ask(self, blob: Blob, offset: int, length: int) -> bytes | None:
        """None if the server ignores ranges."""
        session, span = self._client.session, f"{offset}-{offset + length - 1}"
        url, data = session.url(f"blobs/{blob.digest}"), bytearray()
        try:
            async with (
                asyncio.timeout(self._seconds + length / _SLOWEST_BYTES_PER_SECOND),
                session.request(url, {"Range": f"bytes={span}"}) as response,
            ):
                if response.status_code != httpx.codes.PARTIAL_CONTENT:
                    return None
                if not response.headers.get("Content-Range", "").startswith(f"bytes {span}/"):
                    raise CorruptDataError("the registry sent another range than was asked for")
                async for piece in response.aiter_raw():
                    data += piece
                    if len(data) > length:
                        break
        except TimeoutError:
            raise httpx.ReadTimeout("") from None
        if len(data) != length:
            raise CorruptDataError("the registry sent a range of the wrong length")
        return bytes(data)

    async def _download(self, blob: Blob) -> BinaryIO:
        if blob.digest not in self._whole:
            logger.warning("%s ignores ranges, so a layer is downloaded whole", self.registry)
            async with AsyncExitStack() as own:
                file = own.enter_context(tempfile.TemporaryFile(dir=self._spool))  # noqa: SIM115
                await self._client.download(blob, file)
                file.flush()
                self._files.push_async_exit(own.pop_all())
            self._whole[blob.digest] = file
        return self._whole[blob.digest]


@asynccontextmanager
async def open_ranges(remote: Remote, spool: Path) -> AsyncIterator[Ranges]:
    """Whole layers, if any are needed, lie in nameless files in `spool` until this closes."""
    async with remote.open(logger.debug) as client, AsyncExitStack() as files:
        yield Ranges(remote, client, spool, files)
