"""The block storage backend: asks the block server for devices, and fetches chunks for it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_core.host.tasks import Tasks, keep_repeating, to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.storage import FileSource, Hint
from aenv_core.model.errors import AenvError
from aenv_core.model.snapshot import EXT4, EXT4_LAYER, Chunk, StoredFile
from aenv_overlaybd.daemon import start_server, stop_server
from aenv_overlaybd.fetching import ChunkDownloader, StallError
from aenv_overlaybd.formats.image import FORMAT
from aenv_overlaybd.layout import pack_layout
from aenv_overlaybd.link import ENDED, BlockServerLink, open_socket
from aenv_overlaybd.paths import ServerPaths
from aenv_overlaybd.prefetching import prefetch_and_record
from aenv_overlaybd.settings import OverlaybdSettings
from aenv_overlaybd.wire import VERSION, Message

_SWEEP_SECONDS = 1
# Far longer than a recovery takes to attach what its sandboxes read.
_INHERITED_SECONDS = 600

logger = logging.getLogger(__name__)


@dataclass
class _Device:
    link: BlockServerLink
    path: Path
    idle_until: float
    is_in_use: bool = False
    """Whether the block server counts the file as in use."""
    downloader: ChunkDownloader | None = None
    """None for a device from before a restart of `aenv serve`, until the file is attached."""
    hints: set[str] = field(default_factory=set)
    released: asyncio.Event = field(default_factory=asyncio.Event)

    async def retire(self) -> None:
        """Closes once the fetches have ended: readers of other files may wait for those chunks."""
        try:
            if self.downloader:
                await self.downloader.finish()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self.released.set()
        if self.downloader:
            await self.downloader.aclose()


class OverlaybdStorage:
    """Keeps one device for each file that the node has no whole copy of."""

    image_format = FORMAT

    def __init__(self, settings: OverlaybdSettings, host: Host) -> None:
        self._settings = settings
        self._host = host
        self._tasks = Tasks()
        self._paths = ServerPaths(host.home)
        self._link: BlockServerLink | None = None
        self._is_closing = False
        self._connecting = asyncio.Lock()
        self._devices: dict[str, _Device] = {}
        self._users: Counter[str] = Counter()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._broken: set[str] = set()
        """Files whose devices ended before this server knew their users."""

    async def open(self) -> None:
        with suppress(OSError, AenvError):
            link, files = await self._connect()
            for file_id, (path, is_in_use) in files.items():
                seconds = _INHERITED_SECONDS if is_in_use else self._settings.idle_seconds
                until = time.monotonic() + seconds
                self._devices[file_id] = _Device(link, Path(path), until, is_in_use)
        await self._connected()
        self._tasks.spawn(keep_repeating(self._sweep, _SWEEP_SECONDS, "Cannot remove idle devices"))

    async def aclose(self) -> None:
        """What is still attached stays readable."""
        self._is_closing = True
        await self._tasks.aclose()
        if self._link:
            await self._link.aclose()
        for device in self._devices.values():
            await device.aclose()

    async def attach(self, file: StoredFile, source: FileSource, hint: Hint | None = None) -> Path:
        if file.id in self._broken:
            self._broken.remove(file.id)
            source.report(file, ENDED, is_lasting=True)
        self._users[file.id] += 1
        if file.id not in self._locks and (path := self._local_copy(file, source)):
            return path
        attaching = self._tasks.keep(self._attach(file, source, hint))
        try:
            return await asyncio.shield(attaching)
        except BaseException:
            attaching.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._tasks.spawn(self.release(file))
            raise

    async def release(self, file: StoredFile) -> None:
        self._users[file.id] -= 1
        if self._users[file.id] <= 0:
            del self._users[file.id]
            if file.id in self._devices or file.id in self._locks:
                await self._tasks.finish(self._release(file.id))

    def _local_copy(self, file: StoredFile, source: FileSource) -> Path | None:
        device = self._devices.get(file.id)
        if file.format == FORMAT.name or (device and device.is_in_use):
            return None
        # Every start comes by here, and a cached stat costs far less than a thread hop.
        return path if (path := source.local_path(file)).exists() else None

    def _lock_of(self, file_id: str) -> asyncio.Lock:
        return self._locks.setdefault(file_id, asyncio.Lock())

    async def _attach(self, file: StoredFile, source: FileSource, hint: Hint | None) -> Path:
        async with self._lock_of(file.id):
            if path := self._local_copy(file, source):
                return path
            device = self._devices.get(file.id)
            is_cold = device is None
            device = device or await self._serve(file, source)
            call = partial(device.link.call, file_id=file.id)
            if not device.is_in_use or not device.downloader:
                device.downloader = device.downloader or self._downloader(file, source)
                device.is_in_use, device.released = True, asyncio.Event()
                if failure := (await call("claim"))["failure"]:
                    source.report(file, failure)
            if hint and hint.key not in device.hints:
                device.hints.add(hint.key)
                await call("record", key=hint.key)
                about = device.link, file.id, hint, device.released
                self._tasks.spawn(prefetch_and_record(self._settings, *about, is_cold=is_cold))
            return device.path

    async def _serve(self, file: StoredFile, source: FileSource) -> _Device:
        downloader = self._downloader(file, source)
        # Memory is mapped and has any length, which suits a file better than a device.
        kind = self._settings.devices if file.format in (EXT4, EXT4_LAYER, FORMAT.name) else "fuse"
        try:
            size, index = await downloader.chunk_source.describe()
            layout = await asyncio.to_thread(pack_layout, index)
            link = await self._connected()
            reply = await link.call("serve", layout, file_id=file.id, size=size, device=kind)
            if link.is_closed:
                raise AenvError(ENDED)
        except BaseException:
            await downloader.aclose()
            raise
        device = self._devices[file.id] = _Device(link, Path(reply["path"]), time.monotonic())
        device.downloader = downloader
        return device

    def _downloader(self, file: StoredFile, source: FileSource) -> ChunkDownloader:
        return ChunkDownloader(file, source, self._settings.read_timeout_seconds)

    async def _release(self, file_id: str) -> None:
        async with self._lock_of(file_id):
            device = self._devices.get(file_id)
            if device and device.is_in_use and file_id not in self._users:
                device.is_in_use = False
                device.idle_until = time.monotonic() + self._settings.idle_seconds
                device.released.set()
                with suppress(AenvError):
                    await device.link.call("release", file_id=file_id)

    async def _sweep(self) -> None:
        for file_id in list(self._devices):
            try:
                await self._drop_if_idle(file_id)
            except AenvError as error:
                logger.warning("Cannot remove the device of file %s: %s", file_id, error)

    async def _drop_if_idle(self, file_id: str) -> None:
        device = self._devices.get(file_id)
        if not device or (device.is_in_use and device.downloader) or file_id in self._locks:
            return
        if device.idle_until <= time.monotonic():
            async with self._lock_of(file_id):
                device.is_in_use = False
                if (await device.link.call("drop", file_id=file_id))["is_dropped"]:
                    self._devices.pop(file_id, None)
                    self._tasks.spawn(device.retire())

    async def _connected(self) -> BlockServerLink:
        async with self._connecting:
            if self._link and not self._link.is_closed:
                return self._link
            try:
                broken = await to_completion(asyncio.to_thread(stop_server, self._host))
                if not self._link:  # otherwise `_lose_server` has told these files' users
                    self._broken |= broken
                await to_completion(asyncio.to_thread(start_server, self._host))
                return (await self._connect())[0]
            except (OSError, AenvError) as error:
                log = self._paths.log
                raise AenvError(f"the block server does not start: {error}; see {log}") from error

    async def _connect(self) -> tuple[BlockServerLink, dict[str, tuple[str, bool]]]:
        """Also gives each served file's path, and whether the file is in use, by the file's id."""
        link = BlockServerLink(
            await open_socket(self._paths.socket), self._on_message, self._lose_server
        )
        try:
            reply = await link.call(
                "hello",
                version=VERSION,
                cache_bytes=self._settings.cache_mb << 20,
                min_free_bytes=self._settings.min_free_disk_mb << 20,
                read_seconds=self._settings.read_timeout_seconds,
                restart_seconds=self._settings.restart_timeout_seconds,
            )
        except BaseException:
            await link.aclose()
            raise
        self._link = link
        return link, reply["files"]

    def _on_message(self, link: BlockServerLink, message: Message) -> None:
        if link is not self._link or self._is_closing:
            return
        device = self._devices.get(message["file_id"])
        if message["kind"] == "failed":
            if device and device.downloader:
                device.downloader.report_failure(message["cause"])
            return
        chunk = Chunk(message["name"], message["length"])
        if device and device.downloader:
            device.downloader.start(message["number"], chunk, partial(_deliver, link, chunk))
        else:
            _deliver(link, chunk, AenvError("the file is not attached"))

    def _lose_server(self, link: BlockServerLink) -> None:
        if link is not self._link or self._is_closing:
            return
        logger.error("The block server has ended: starting another")
        devices, self._devices = self._devices, {}
        for file_id, device in devices.items():
            if device.is_in_use and device.downloader:
                device.downloader.report_failure(ENDED, is_lasting=True)
            elif device.is_in_use:
                self._broken.add(file_id)
            self._tasks.spawn(device.aclose())
        self._tasks.spawn(self._connected())


def _deliver(link: BlockServerLink, chunk: Chunk, outcome: bytes | AenvError) -> None:
    if isinstance(outcome, bytes):
        link.send("chunk", outcome, name=chunk.name)
    else:
        is_stall = isinstance(outcome, StallError)
        link.send("no_chunk", name=chunk.name, cause=str(outcome), is_stall=is_stall)


@asynccontextmanager
async def open_storage(settings: OverlaybdSettings, host: Host) -> AsyncIterator[OverlaybdStorage]:
    async with aclosing(OverlaybdStorage(settings, host)) as storage:
        await storage.open()
        yield storage
