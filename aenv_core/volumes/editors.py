"""An *editor* is a small machine that runs only the agent, on a clone of one volume's disk.

The content API reads and writes through editors, since the host must not open a disk that a guest
has written. An editor whose clone is still the volume's present version is kept for the next call.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from aenv_core.guest.volume_files import VolumeFiles
from aenv_core.machines.admission import Admission
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import Instances, StartTerms
from aenv_core.model.errors import CapacityError
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress
from aenv_core.model.snapshot import EXT4, IMAGE, Snapshot, StartSettings, StoredFile
from aenv_core.model.volume import Volume, VolumeMount
from aenv_core.settings.workloads import MIN_DISK_MB
from aenv_core.snapshots.service import Draft
from aenv_core.snapshots.work import explaining_os_errors
from aenv_core.volumes.saving import save_volumes

# In a tmpfs, so that a copy of an image's whole root does not meet the folder.
FOLDER = "/dev/.aenv-volume"
_SIZE = Resources(1, 256, MIN_DISK_MB)
_TERMS = StartTerms(Egress(internet=False))
_AT_ONCE_FOR_A_KEY, _WAIT_SECONDS = 8, 30
_MAX_IDLE, _IDLE_SECONDS = 8, 3


@dataclass(eq=False, repr=False)
class Editor:
    instance: Instance
    version: str | None = None
    """The volume's snapshot whose files the clone has. None while the clone may differ."""
    expiry: asyncio.TimerHandle | None = None

    @property
    def files(self) -> VolumeFiles:
        return VolumeFiles(self.instance.guest.channel, FOLDER)


@dataclass(eq=False, repr=False)
class Editors:
    _instances: Instances
    _admission: Admission

    def __post_init__(self) -> None:
        self._snapshots = self._instances.snapshots
        self._idle: dict[str, Editor] = {}
        self._turns = defaultdict[str, asyncio.Semaphore](
            partial(asyncio.Semaphore, _AT_ONCE_FOR_A_KEY)
        )

    @asynccontextmanager
    async def open(
        self, volume: Volume, version: Snapshot | None, root: Snapshot | None = None
    ) -> AsyncIterator[Editor]:
        """Without a `version`, the disk is empty. With `root`, the editor has those files too."""
        turns = self._turns[volume.owner]
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                await turns.acquire()
        except TimeoutError:
            raise CapacityError(
                f"{_AT_ONCE_FOR_A_KEY} other calls of this key are using volumes"
            ) from None
        try:
            editor = self._take_idle(volume.id)
            if editor and (editor.instance.lost or editor.version != volume.snapshot_id):
                self._instances.end(editor.instance)
                editor = None
            editor = editor or await self._start(volume, version, root)
            try:
                yield editor
            finally:
                self._put_back(volume.id, editor)
        finally:
            turns.release()

    async def save(self, volume: Volume, editor: Editor, held: ExitStack) -> StoredFile:
        """The editor's disk as it is now. A snapshot keeps the file until `held` closes."""
        saved = await save_volumes(self._snapshots, editor.instance, volume.owner, held)
        (disk,) = saved.files.values()
        return disk

    async def _start(
        self, volume: Volume, version: Snapshot | None, root: Snapshot | None
    ) -> Editor:
        self._admission.require_disk()
        mount = VolumeMount(volume.id, volume.name, FOLDER, read_only=False)
        base = root or Snapshot("", {}, StartSettings(), volume.vmm)
        files = {**base.files, **(version.files if version else {})}
        async with AsyncExitStack() as unused:
            drafts = {} if root else {IMAGE: await self._empty_disk(MIN_DISK_MB, unused)}
            if not version:
                drafts[mount.role] = await self._empty_disk(volume.size_mb, unused)
            held = unused.enter_context(ExitStack())
            whole = replace(base, files=files, volumes=(mount,))
            snapshot = await self._snapshots.add(volume.owner, whole, drafts, held, durable=False)
            # The agent packs no more of a root than its own disk could hold.
            size = replace(_SIZE, disk_mb=volume.size_mb) if root else _SIZE
            instance = await self._instances.start(snapshot, size, _TERMS, building=not root)
        return Editor(instance, version.id if version else None)

    async def _empty_disk(self, size_mb: int, unused: AsyncExitStack) -> Draft:
        disks = self._snapshots.volume
        path = self._instances.hold_disk(disks.new_name(), unused)
        with explaining_os_errors("cannot make a disk for the volume"):
            await asyncio.to_thread(lambda: disks.clone(disks.blank(size_mb), path))
        return Draft(path, EXT4)

    def _take_idle(self, volume_id: str) -> Editor | None:
        editor = self._idle.pop(volume_id, None)
        if editor and editor.expiry:
            editor.expiry.cancel()
        return editor

    def _end_idle(self, volume_id: str) -> None:
        if editor := self._take_idle(volume_id):
            self._instances.end(editor.instance)

    def _put_back(self, volume_id: str, editor: Editor) -> None:
        if not editor.version or editor.instance.storage_error:
            self._instances.end(editor.instance)
            return
        self._end_idle(volume_id)
        if len(self._idle) >= _MAX_IDLE:
            self._end_idle(next(iter(self._idle)))
        loop = asyncio.get_running_loop()
        editor.expiry = loop.call_later(_IDLE_SECONDS, self._end_idle, volume_id)
        self._idle[volume_id] = editor

    def close(self) -> None:
        for volume_id in list(self._idle):
            self._end_idle(volume_id)
