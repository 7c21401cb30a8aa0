"""Lets a node's other workers use snapshots' files, which only the main worker attaches.

So block storage, the fetching of whole copies and their eviction all stay in one process.
"""

import asyncio
import os
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from aenv_core.catalog.database import Catalog
from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.storage import FileSource, Hint, SnapshotStore
from aenv_core.model.errors import AenvError
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.snapshot import Snapshot, StoredFile
from aenv_core.model.template import Build
from aenv_core.peers.calls import Peers
from aenv_core.snapshots.hints import StoredHint
from aenv_core.snapshots.publisher import Publisher
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.volume import Volume

# So that a template in steady use costs the main worker nothing.
_LINGER_SECONDS = 2


class FilesForOthers:
    """The main worker's side."""

    def __init__(self, snapshots: SnapshotService, publisher: Publisher, peers: Peers) -> None:
        self._snapshots = snapshots
        self._held: defaultdict[tuple[int, int], dict[int, AsyncExitStack]] = defaultdict(dict)
        """By a worker's number and pid, and then by its own number for the attachment."""
        peers.offer("files.format", self._format)
        peers.offer("files.attach", self._attach)
        peers.offer("files.release", self._release)
        peers.offer("files.release_lost", self._release_lost)
        peers.offer("files.repair", snapshots.repair)
        peers.offer("files.publish", publisher.publish)
        peers.offer("files.store", publisher.store)
        snapshots.source.watch_failures(
            lambda *failure: peers.tell_others("files.failed", *failure)
        )

    async def _format(self) -> str | None:
        return self._snapshots.served_format

    async def _attach(
        self,
        process: tuple[int, int],
        number: int,
        file: StoredFile,
        hint: tuple[str, str] | None,
        whole: bool,
    ) -> tuple[Path, tuple[float, str, bool] | None]:
        async with AsyncExitStack() as held:
            stored = StoredHint(self._snapshots.hints, *hint) if hint else None
            path = await self._snapshots.attach(file, held, stored, whole=whole)
            self._held[process][number] = held.pop_all()
        return path, self._snapshots.source.failures.get(file.id)

    async def _release(self, process: tuple[int, int], number: int) -> None:
        if held := self._held[process].pop(number, None):
            await held.aclose()

    async def _release_lost(self, replacement: tuple[int, int]) -> None:
        for process in [each for each in self._held if each[0] == replacement[0]]:
            if process != replacement:
                for held in self._held.pop(process).values():
                    await held.aclose()


@dataclass(eq=False)
class _Attachment:
    number: int
    path: asyncio.Task[Path]
    users: int = 0
    timer: asyncio.TimerHandle | None = None


class _NoBlockStorage:
    image_format = None

    async def attach(self, file: StoredFile, source: FileSource, hint: Hint | None = None) -> Path:
        raise AssertionError("only the main worker attaches files")

    async def release(self, file: StoredFile) -> None:
        pass


class SnapshotsOnMain(SnapshotService):
    """Another worker's `SnapshotService`. Call `connect` first."""

    def __init__(
        self, catalog: Catalog, volume: Volume, store: SnapshotStore, node: str, peers: Peers
    ) -> None:
        super().__init__(catalog, volume, store, _NoBlockStorage(), node)
        self._peers, self._process = peers, (peers.worker.number, os.getpid())
        self._attachments: dict[tuple[StoredFile, bool], _Attachment] = {}
        self._last_number, self._tasks = 0, Tasks()
        peers.offer("files.failed", self._note_failure)

    async def connect(self) -> None:
        self.served_format = await self._peers.on_main("files.format")

    async def release_lost(self) -> None:
        """Release what the worker before this one had. Its machines must be attached again."""
        await self._peers.on_main("files.release_lost", self._process)

    async def aclose(self) -> None:
        await self._tasks.aclose()
        await super().aclose()

    async def _note_failure(self, file: StoredFile, cause: str, is_lasting: bool) -> None:
        self.source.note_failure(file, cause, is_lasting)

    async def repair(self, snapshot: Snapshot) -> bool:
        return bool(await self._peers.on_main("files.repair", snapshot))

    async def attach(
        self,
        file: StoredFile,
        held: AsyncExitStack,
        hint: Hint | None = None,
        *,
        whole: bool = False,
    ) -> Path:
        key = file, whole
        attachment = self._attachments.get(key)
        if not attachment or self._is_outdated(file, attachment.path):
            self._last_number += 1
            asking = self._ask(self._last_number, file, cast(StoredHint | None, hint), whole)
            attachment = _Attachment(self._last_number, self._tasks.keep(asking))
            self._attachments[key] = attachment
        attachment.users += 1
        if attachment.timer:
            attachment.timer.cancel()
        held.callback(self._leave, key, attachment)
        return await asyncio.shield(attachment.path)

    def _is_outdated(self, file: StoredFile, path: asyncio.Task[Path]) -> bool:
        """Whether the attaching has failed, or a whole copy has been lost or damaged since."""
        if not path.done():
            return False
        if path.cancelled() or path.exception():
            return True
        return path.result() == self.source.local_path(file) and self._local_size(file) != file.size

    async def _ask(
        self, number: int, file: StoredFile, hint: StoredHint | None, whole: bool
    ) -> Path:
        named = (hint.file_id, hint.key) if hint else None
        asked = self._process, number, file, named, whole
        path, failure = await self._peers.on_main("files.attach", *asked)
        if failure:
            self.source.failures[file.id] = failure
        return cast(Path, path)

    def _leave(self, key: tuple[StoredFile, bool], attachment: _Attachment) -> None:
        async def release() -> None:
            await asyncio.gather(attachment.path, return_exceptions=True)
            with suppress(AenvError):  # the server is stopping
                await self._peers.on_main("files.release", self._process, attachment.number)

        def expire() -> None:
            if self._attachments.get(key) is attachment:
                del self._attachments[key]
            self._tasks.spawn(release())

        attachment.users -= 1
        if not attachment.users:
            attachment.timer = asyncio.get_running_loop().call_later(_LINGER_SECONDS, expire)


class PublisherOnMain(Publisher):
    """Another worker's `Publisher`. Two workers that stored one file would each record it."""

    def __init__(self, snapshots: SnapshotService, peers: Peers) -> None:
        super().__init__(snapshots)
        self._peers = peers

    async def store(self, snapshot_id: str) -> None:
        await self._peers.on_main("files.store", snapshot_id)

    async def publish(self, snapshot: Snapshot, subject: Build | Sandbox) -> None:
        await self._peers.on_main("files.publish", snapshot, subject)
