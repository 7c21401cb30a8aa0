"""Removes what nothing uses: first catalog rows, then this node's files, then stored blobs."""

import asyncio
import logging
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from aenv_core.catalog import garbage, snapshots, stored, sweep
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.keys import CATALOG_KEY
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import AenvError, ConflictError, NotFoundError
from aenv_core.peers.calls import Peers
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.work import batches, explaining_os_errors, together

_MIN_LEASE_SECONDS = 600
_DELETIONS_AT_ONCE = 4
# An early pass waits this share of the interval. Passes take at most this share of all time.
_EARLY_SHARE = 1 / 30

logger = logging.getLogger(__name__)


async def require_own_store(catalog: Catalog, store: SnapshotStore) -> None:
    """Claims a store that no catalog owns. Raises ConflictError if another catalog owns it."""
    own = await catalog.run(stored.catalog_id)
    try:
        named = await store.get(CATALOG_KEY)
    except NotFoundError:
        await catalog.sync()
        await store.put(CATALOG_KEY, own.encode())
        named = await store.get(CATALOG_KEY)
    if (other := named[:64].decode(errors="replace").strip()) != own:
        raise ConflictError(
            f"the snapshot store belongs to catalog {other!r}, and this one is {own!r}: "
            f"restore that catalog, or delete the store's `{CATALOG_KEY}` to hand it over"
        )


@dataclass(eq=False)
class Collector:
    """Runs this node's garbage collection. docs/store.md says what stays, and for how long."""

    _catalog: Catalog
    _snapshots: SnapshotService
    _store: SnapshotStore
    _node: str
    _seconds: float
    _peers: Peers = field(default_factory=Peers)
    """Only the main worker collects. The node's holds are those of all workers."""
    _reader: Catalog | None = None
    """Another connection to the catalog, for searches through all rows."""

    def __post_init__(self) -> None:
        self._search = (self._reader or self._catalog).run
        self._acknowledged_round = 0
        self._refused: set[str] = set()
        self._peers.offer("holds.held", self._snapshots.held)
        self._peers.offer("holds.refuse", self._snapshots.refuse)
        self._peers.offer("holds.released", self._note_released)

    async def _note_released(self) -> None:
        self._snapshots.secrets_released.set()

    async def keep_waking_main(self) -> None:
        """What another worker does in place of `run`."""
        while await self._snapshots.secrets_released.wait():
            self._snapshots.secrets_released.clear()
            with suppress(AenvError):
                await self._peers.on_main("holds.released")
            await asyncio.sleep(self._seconds * _EARLY_SHARE)

    async def _held(self) -> set[str]:
        return set[str]().union(*await self._peers.ask_all("holds.held"))

    async def run(self) -> None:
        now = asyncio.get_running_loop().time
        last_warning = None
        while True:
            began = now()
            self._snapshots.secrets_released.clear()
            try:
                await self.collect()
                last_warning = None
            except AenvError as error:
                if str(error) != last_warning:
                    logger.warning("Garbage is not being collected: %s", error)
                last_warning = str(error)
            except Exception:
                logger.exception("A pass of garbage collection failed")
            await self._sleep_between_passes(now() - began)

    async def _sleep_between_passes(self, pass_seconds: float) -> None:
        """Sleeps for the interval, or less if a user's variables wait to be erased."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                await asyncio.sleep(max(self._seconds * _EARLY_SHARE, pass_seconds / _EARLY_SHARE))
                await self._snapshots.secrets_released.wait()

    async def collect(self) -> None:
        """Runs one pass. Raises only AenvError, and the next pass does what is left."""
        with explaining_os_errors("cannot delete a file"):
            for suspects in await self._search(sweep.find_suspects):
                await self._remove_snapshots(suspects)
            for batch in batches(
                await self._search(garbage.unused_file_ids), garbage.FILES_AT_ONCE
            ):
                await self._unlink(await self._catalog.run(garbage.remove_files, batch))
            await require_own_store(self._catalog, self._store)
            await self._remove_strays()
            await self._delete_blobs()

    async def _lease(self) -> sweep.HoldLease:
        seconds = max(_MIN_LEASE_SECONDS, 5 * self._seconds)
        return sweep.HoldLease(self._node, seconds, await self._held(), self._acknowledged_round)

    async def _remove_snapshots(self, suspects: sweep.Suspects) -> None:
        while True:
            watched = self._refused
            lease = await self._lease()
            verdict = await self._catalog.run(sweep.mark_and_sweep, lease, watched, suspects)
            # What one worker holds, such as a snapshot that it has just made, no other may refuse.
            unheld = verdict.condemned - await self._held() if verdict.condemned else set()
            refusals = await self._peers.ask_all("holds.refuse", unheld, verdict.gone)
            self._refused = unheld.intersection(*refusals)
            if verdict.condemned <= self._refused:
                self._acknowledged_round = verdict.round
            if verdict.condemned == watched:
                return

    async def _unlink(self, names: Iterable[str]) -> None:
        def unlink() -> None:
            for name in names:
                (self._snapshots.volume.files / name).unlink(missing_ok=True)

        # Without the sync, a power cut could bring back rows without their files.
        await self._catalog.sync()
        await asyncio.to_thread(unlink)

    async def _remove_strays(self) -> None:
        """Removes files that a crash left unrecorded, or that another node has collected."""
        names = await asyncio.to_thread(os.listdir, self._snapshots.volume.files)
        # A new file is held from before it appears until it has a row.
        kept = await self._held() | await self._search(snapshots.file_ids)
        self._snapshots.uses.keep_only(kept)
        # Block storage's work on a file is named `.ID.something`.
        if strays := [name for name in names if name.lstrip(".").partition(".")[0] not in kept]:
            await self._unlink(strays)

    async def _delete_blobs(self) -> None:
        while keys := await self._catalog.run(garbage.next_blobs):
            await self._catalog.sync()
            for batch in batches(keys, _DELETIONS_AT_ONCE):
                await together(map(self._store.delete, batch))
            await self._catalog.run(garbage.forget_blobs, keys)
            await self._catalog.run(sweep.renew, await self._lease())
