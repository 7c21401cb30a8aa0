"""Downloads layers, and has a chrooted process unpack each while the later ones download."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from aenv_core.host.tasks import cancel_and_wait, to_completion
from aenv_core.images.changeset import MAX_ENTRIES
from aenv_core.images.ext4 import write_ext4
from aenv_core.images.failures import disk_full, one_line
from aenv_core.images.image import Log
from aenv_core.images.manifest import Layer
from aenv_core.images.programs import running
from aenv_core.images.roots import Root, disk_root, make_empty_root, overlay_root
from aenv_core.model.errors import CorruptDataError, ImageError
from aenv_core.settings.images import ImageSettings

if TYPE_CHECKING:
    from aenv_core.images.worker import WorkerReply

_REPORT_SECONDS = 1


class LayerFetcher(Protocol):
    async def fetch(self, layer: Layer, destination: Path) -> None: ...

    async def require(self, layer: Layer) -> None:
        """Raises ImageError unless `fetch` would be given the layer."""


class LayerSource(Protocol):
    def open(self, log: Log) -> AbstractAsyncContextManager[LayerFetcher]: ...


class Unpacker:
    """The work on one image's layers, whose downloads it keeps in the folder `blobs`."""

    def __init__(
        self, fetcher: LayerFetcher, blobs: Path, settings: ImageSettings, log: Log
    ) -> None:
        self._fetcher = fetcher
        self._blobs = blobs
        self._max_bytes = settings.max_size_mb << 20
        self._log = log
        self._slots = asyncio.Semaphore(settings.parallel_downloads)
        self._fetches: dict[str, tuple[Layer, asyncio.Task[None]]] = {}
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def aclose(self) -> None:
        fetches = (task for _, task in self._fetches.values())
        await to_completion(cancel_and_wait(self._reporting, *fetches))

    async def require(self, layers: Sequence[Layer]) -> None:
        """Must pass before a disk of these layers is reused: a manifest can name any digest."""
        for layer in layers:
            await self._fetcher.require(layer)

    def start_downloads(self, layers: Sequence[Layer]) -> None:
        async def fetch(layer: Layer) -> None:
            async with self._slots:
                await self._fetcher.fetch(layer, self._blobs / layer.digest)

        for layer in layers:
            if layer.digest not in self._fetches:
                self._fetches[layer.digest] = layer, asyncio.create_task(fetch(layer))

    async def write_layer_disk(
        self, layers: Sequence[Layer], below: Sequence[Path], work: Path, destination: Path
    ) -> None:
        """Writes what the layers change in the disks `below`, in overlayfs's form.

        `below` goes from the top down. `work` is an empty folder that overlayfs can write to.
        """
        if below:
            async with _in_thread(overlay_root(below, work)) as root:
                await self.unpack(layers, root)
        else:
            await self.unpack(layers, make_empty_root(work / "upper"))
        await write_ext4(work / "upper", destination)

    async def change_disk(self, layers: Sequence[Layer], disk: Path) -> None:
        """Applies the layers to an ext4 that this host has made."""
        async with _in_thread(disk_root(disk)) as root:
            await self.unpack(layers, root)

    async def unpack(self, layers: Sequence[Layer], root: Root) -> None:
        self.start_downloads(layers)
        limits = self._max_bytes - root.used_bytes, MAX_ENTRIES - root.used_entries
        async with running(
            *(sys.executable, "-P", "-X", "utf8", "-m", "aenv_core.images.worker"),
            *map(str, (root.path, self._blobs, *limits)),
            env={**os.environ, "LC_ALL": "C"},
        ) as worker:
            for layer in layers:
                await self._fetches[layer.digest][1]
                self._log(await _unpack(worker, layer))

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            fetches = list(self._fetches.values())
            if not all(task.done() for _, task in fetches):
                paths = [self._blobs / layer.digest for layer, _ in fetches]
                done = await asyncio.to_thread(_total_size, paths) / (1 << 20)
                total = sum(layer.size for layer, _ in fetches) / (1 << 20)
                self._log(f"Downloading layers ({done:.1f} of {total:.1f} MiB)")


@asynccontextmanager
async def _in_thread(mounting: AbstractContextManager[Root]) -> AsyncIterator[Root]:
    """Enters and leaves in a thread. A cancellation waits for either, so no mount is lost."""
    entering = asyncio.ensure_future(asyncio.to_thread(mounting.__enter__))
    try:
        yield await to_completion(entering)
    except BaseException as error:
        if not entering.exception():
            leaving = asyncio.to_thread(mounting.__exit__, type(error), error, error.__traceback__)
            await to_completion(leaving)
        raise
    await to_completion(asyncio.to_thread(mounting.__exit__, None, None, None))


def _total_size(paths: Sequence[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.exists())


async def _unpack(worker: asyncio.subprocess.Process, layer: Layer) -> str:
    assert worker.stdin
    assert worker.stdout
    if not worker.stdin.is_closing():
        worker.stdin.write(f"{layer.digest} {layer.diff_id}\n".encode())
    if not (line := await worker.stdout.readline()):
        errors = (await worker.communicate())[1].decode(errors="replace").splitlines()
        cause = errors[-1] if errors else f"exit status {worker.returncode}"
        raise ImageError(f"the process that unpacks layers ended: {one_line(cause)}")
    reply: WorkerReply = json.loads(line)
    match reply["outcome"]:
        case "unpacked":
            return reply["message"]
        case "corrupt":
            raise CorruptDataError(reply["message"])
        case "disk full":
            raise disk_full("unpack the image")
        case "failed":
            raise ImageError(reply["message"])
