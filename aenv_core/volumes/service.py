"""The `Volumes` interface of one node. The interface's docstrings say what each method promises."""

import asyncio
import os
import posixpath
import stat
import tempfile
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Sequence,
)
from contextlib import ExitStack, aclosing, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import IO, TypeVar
from weakref import WeakValueDictionary

from aenv_core.catalog import volumes as queries
from aenv_core.guest.volume_files import VolumeFiles
from aenv_core.ids import new_id
from aenv_core.machines.admission import Admission
from aenv_core.machines.instances import Instances
from aenv_core.model.errors import DiskFullError, InvalidRequestError, NotFoundError
from aenv_core.model.recipe import FromImage
from aenv_core.model.volume import Attributes, Volume, VolumeEntry, VolumeRequest
from aenv_core.snapshots.work import explaining_os_errors
from aenv_core.templates.service import TemplateService
from aenv_core.volumes.editors import FOLDER, Editor, Editors
from aenv_core.volumes.publisher import VolumePublisher
from aenv_core.volumes.records import VolumeRecords, check_name

T = TypeVar("T")

_MAX_PATH_BYTES = 4095
_MAX_ID = 0xFFFF_FFFE
_PIECE = 1 << 20


@dataclass(eq=False, repr=False)
class VolumeService(VolumeRecords):
    _instances: Instances
    _admission: Admission
    _templates: TemplateService
    publisher: VolumePublisher

    def __post_init__(self) -> None:
        self._node = self._instances.snapshots.node
        self._editors = Editors(self._instances, self._admission)
        self._changing = WeakValueDictionary[str, asyncio.Lock]()
        self.close = self._editors.close

    async def _note_change(self) -> None:
        await super()._note_change()
        await self.publisher.wake()

    async def _make_durable(self, volume: Volume) -> None:
        await self._note_change()
        if self._catalog.is_shared:  # a cluster outlives its nodes
            await self.publisher.store(volume)

    async def create(self, owner: str, request: VolumeRequest) -> Volume:
        check_name(request.name)
        source = _plain(request.image_path)
        size = self._admission.shape(None, disk_mb=request.size_mb)
        await self._catalog.run(queries.require_free_name, owner, request.name)
        now, vmm = datetime.now(UTC), self._instances.vmm_name
        volume = Volume(
            new_id(), owner, request.name, size.disk_mb, request.read_only, vmm, now, now, ""
        )
        with ExitStack() as held:
            root = None
            if request.image:
                image = FromImage(request.image)
                _, built = await self._templates.from_image(owner, image, size, held)
                root = built.without_memory()
            async with self._editors.open(volume, None, root) as editor:
                if root:
                    await _copy_from_root(editor, source, volume.size_mb)
                else:  # any user of a sandbox may write
                    await editor.files.set_attributes("/", Attributes(mode=0o777))
                disk = await self._editors.save(volume, editor, held)
                volume = await self._catalog.run(queries.add, self._node, volume, disk)
                editor.version = None if root else volume.snapshot_id
        await self._make_durable(volume)
        return volume

    @asynccontextmanager
    async def _reading(self, owner: str, name: str) -> AsyncIterator[VolumeFiles]:
        with ExitStack() as held:
            volume, version = await self.publisher.present(owner, name, held)
            async with self._editors.open(volume, version) as editor:
                yield editor.files

    async def _change(
        self, owner: str, name: str, work: Callable[[VolumeFiles], Awaitable[T]]
    ) -> T:
        """Make the next version. If another process made one meanwhile, `work` runs again on it."""
        volume_id = (await self.get(owner, name)).id
        async with self._changing.setdefault(volume_id, asyncio.Lock()):
            changed = None
            while not changed:
                with ExitStack() as held:
                    volume, version = await self.publisher.present(owner, volume_id, held)
                    queries.require_writable(volume)
                    async with self._editors.open(volume, version) as editor:
                        editor.version = None
                        result = await work(editor.files)
                        disk = await self._editors.save(volume, editor, held)
                        replacing = queries.replace_disk
                        changed = await self._catalog.run(replacing, self._node, volume, disk)
                        editor.version = changed.snapshot_id if changed else None
        await self._make_durable(changed)
        return result

    async def stat(self, owner: str, volume: str, path: str) -> VolumeEntry:
        path = _plain(path)
        async with self._reading(owner, volume) as files:
            return await files.stat(path)

    async def list_dir(
        self, owner: str, volume: str, path: str, depth: int
    ) -> Sequence[VolumeEntry]:
        path = _plain(path)
        async with self._reading(owner, volume) as files:
            return await files.list_dir(path, depth)

    async def read(self, owner: str, volume: str, path: str) -> AsyncGenerator[bytes]:
        async def pieces(path: str) -> AsyncGenerator[bytes]:
            async with self._reading(owner, volume) as files, aclosing(files.read(path)) as content:
                async for piece in content:
                    yield piece

        await anext(stream := pieces(_plain(path)))  # raises if the file cannot be opened
        return stream

    async def write(
        self,
        owner: str,
        volume: str,
        path: str,
        attributes: Attributes,
        content: AsyncIterable[bytes],
        *,
        force: bool = False,
    ) -> VolumeEntry:
        path = _plain(path)
        _check_attributes(attributes)
        queries.require_writable(found := await self.get(owner, volume))
        # Received first, so that a slow client holds up no other, and the write can be repeated.
        async with self._received(found, content) as file:
            return await self._change(
                owner, found.id, lambda files: files.write(path, attributes, _pieces(file), force)
            )

    @asynccontextmanager
    async def _received(
        self, volume: Volume, content: AsyncIterable[bytes]
    ) -> AsyncIterator[IO[bytes]]:
        with ExitStack() as stack:
            with explaining_os_errors("cannot receive the file"):
                folder = self._instances.snapshots.volume.private
                file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
                async for piece in content:
                    if file.tell() + len(piece) > volume.size_mb << 20:
                        raise DiskFullError(f"the file exceeds the volume's {volume.size_mb} MB")
                    self._admission.require_disk()
                    await asyncio.to_thread(file.write, piece)
                await asyncio.to_thread(file.flush)
            yield file

    async def make_dir(
        self, owner: str, volume: str, path: str, attributes: Attributes, *, force: bool = False
    ) -> VolumeEntry:
        path = _plain(path)
        _check_attributes(attributes)
        return await self._change(
            owner, volume, lambda files: files.make_dir(path, attributes, force)
        )

    async def set_attributes(
        self, owner: str, volume: str, path: str, attributes: Attributes
    ) -> VolumeEntry:
        path = _plain(path)
        _check_attributes(attributes)
        return await self._change(
            owner, volume, lambda files: files.set_attributes(path, attributes)
        )

    async def remove(self, owner: str, volume: str, path: str) -> None:
        if (path := _plain(path)) == "/":
            raise InvalidRequestError("a volume's root cannot be removed: delete the volume")
        await self._change(owner, volume, lambda files: files.remove(path))


async def _copy_from_root(editor: Editor, source: str, size_mb: int) -> None:
    guest = editor.instance.guest
    if not (found := await guest.files.find(source)):
        raise NotFoundError(f"the image has no {source}")
    if not stat.S_ISDIR(found.mode):
        raise InvalidRequestError(f"the image's {source} is no folder")
    try:
        async with aclosing(guest.pack([(posixpath.join(source, "."), FOLDER)], size_mb)) as files:
            await guest.files.unpack(files, "0", keep_owners=True, update_folders=True)
    except DiskFullError as error:
        raise DiskFullError(f"the image's files do not fit in {size_mb} MB: {error}") from error


async def _pieces(file: IO[bytes]) -> AsyncIterator[bytes]:
    offset = 0
    while piece := await asyncio.to_thread(os.pread, file.fileno(), _PIECE, offset):
        offset += len(piece)
        yield piece


def _plain(path: str) -> str:
    if not path or "\0" in path or len(path.encode(errors="replace")) >= _MAX_PATH_BYTES:
        raise InvalidRequestError(f"{path[:80]!r} is no path in a volume")
    return posixpath.normpath("/" + path.lstrip("/"))


def _check_attributes(given: Attributes) -> None:
    if not all(0 <= (each or 0) <= _MAX_ID for each in (given.uid, given.gid)):
        raise InvalidRequestError(f"uid and gid must be from 0 to {_MAX_ID}")
    if not 0 <= (given.mode or 0) <= 0o7777:
        raise InvalidRequestError(f"the mode must be from 0 to {0o7777}, which is 7777 in octal")
