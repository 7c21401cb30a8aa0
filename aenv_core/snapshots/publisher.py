"""Copies snapshots to the store: a ready build's in the background, and any other when asked."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from aenv_core.catalog import lineage, stored, templates
from aenv_core.catalog.manifest import Manifest
from aenv_core.flights import SingleFlight
from aenv_core.host.tasks import to_completion, wait_at_most
from aenv_core.model.errors import AenvError, NotFoundError
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.snapshot import IMAGE, Snapshot, StoredFile, role_kind
from aenv_core.model.template import Build
from aenv_core.snapshots.pages import KnownPages
from aenv_core.snapshots.service import SnapshotService
from aenv_core.snapshots.work import explaining_os_errors, until_done
from aenv_core.snapshots.writer import FileWriter

_RETRY_SECONDS = 30
# Builds go one at a time, so that a large image leaves a slot for paused sandboxes.
_SNAPSHOTS_AT_ONCE = 2

logger = logging.getLogger(__name__)


class Publisher:
    """To *store* a snapshot is to upload its files. To *publish* it also writes a manifest."""

    def __init__(self, snapshots: SnapshotService) -> None:
        self._snapshots = snapshots
        self._catalog = snapshots.catalog
        self._store = snapshots.store
        self._node = snapshots.node
        self._writer = FileWriter(self._catalog, self._store, snapshots.source)
        self._flights: SingleFlight[None] = SingleFlight()
        self._upload_slots = asyncio.Semaphore(_SNAPSHOTS_AT_ONCE)
        self._work = asyncio.Event()

    def wake(self) -> None:
        self._work.set()

    async def run(self, delay_seconds: float = 0) -> None:
        now = asyncio.get_running_loop().time
        retry_at: dict[str, float] = {}
        while True:
            self._work.clear()
            builds = await until_done(
                self._unpublished, _RETRY_SECONDS, "look for templates to store"
            )
            earlier, retry_at = retry_at, {}
            first_try_at = now() + delay_seconds
            for build in sorted(builds, key=lambda build: build.created_at):
                if (due := earlier.get(build.id, first_try_at)) > now():
                    retry_at[build.id] = due
                elif not await self._try_publish(build):
                    retry_at[build.id] = now() + _RETRY_SECONDS
            wait = min(retry_at.values()) - now() if retry_at else None
            await wait_at_most(self._work, wait)

    async def flush(self) -> bool:
        """Publishes all waiting builds now. False if a build is still only on this node."""
        return all([await self._try_publish(build) for build in await self._unpublished()])

    async def _unpublished(self) -> Sequence[Build]:
        return await self._catalog.run(templates.unpublished, self._node)

    async def store(self, snapshot_id: str) -> None:
        """Makes the snapshot usable on every node. Raises only AenvError."""
        with explaining_os_errors("cannot copy the snapshot to the store"):
            await self._store_once(snapshot_id)

    async def _try_publish(self, build: Build) -> bool:
        assert build.snapshot_id
        try:
            await self.publish(await self._snapshots.snapshot(build.snapshot_id), build)
        except NotFoundError:
            return False  # the build has been deleted since
        except AenvError as error:
            logger.warning("Template %s is only on this node: %s", build.template.name, error)
            return False
        except Exception:
            logger.exception("Template %s is only on this node", build.template.name)
            return False
        return True

    async def publish(self, snapshot: Snapshot, subject: Build | Sandbox) -> None:
        """Returns once the snapshot is whole in the store. Raises only AenvError. Safe to cancel.

        A subject that has gone, or a sandbox that still has its machine, gets no manifest.
        """
        with (
            self._snapshots.holds.keep(snapshot.id),
            explaining_os_errors("cannot copy the snapshot to the store"),
        ):
            await self._store_once(snapshot.id)
            if isinstance(subject, Sandbox):
                revision = subject.pause.revision if subject.pause else 0
                await self.put_manifest(
                    Manifest(sandbox=subject, snapshot=snapshot, revision=revision)
                )
                return
            revision, tags = await self._catalog.run(templates.tags_to_publish, subject.id)
            manifest = Manifest(build=subject, snapshot=snapshot, revision=revision, tags=tags)
            if await self.put_manifest(manifest):
                await self._catalog.run(
                    templates.mark_published, subject.id, revision, manifest.key
                )

    async def put_manifest(self, manifest: Manifest) -> bool:
        with self._snapshots.holds.keep(manifest.key):
            claim = manifest.key, self._node, manifest.subject_id, manifest.snapshot.id
            if not await self._catalog.run(stored.claim_manifest, *claim):
                return False
            await self._catalog.sync()
            await to_completion(self._store.put(manifest.key, manifest.model_dump_json().encode()))
        return True

    async def _store_once(self, snapshot_id: str) -> None:
        with self._snapshots.holds.keep(snapshot_id):
            await self._flights.join(snapshot_id, partial(self._store_files, snapshot_id))

    async def _store_files(self, snapshot_id: str) -> None:
        snapshot = await self._snapshots.snapshot(snapshot_id)
        is_published = self._snapshots.source.is_published
        if missing := {r: f for r, f in snapshot.files.items() if not await is_published(f)}:
            if ancestor := await self._catalog.run(lineage.to_store_first, snapshot.id):
                with suppress(AenvError, OSError):  # a missing ancestor only costs space
                    await self._store_once(ancestor)
            async with self._upload_slots:
                known = await self._writer.pages_of(await self._replaced_files(snapshot))
                for role, file in missing.items():
                    storing = partial(self._store_file, role_kind(role), file, known)
                    await self._flights.join(file, storing)
        await self._catalog.run(stored.mark_stored, snapshot.id)
        self._snapshots.uses.changed.set()

    async def _replaced_files(self, snapshot: Snapshot) -> set[StoredFile]:
        ancestors = await self._catalog.run(lineage.stored_ancestors, snapshot)
        files = {file for old in ancestors for file in old.files.values()}
        images = {file for old in ancestors for file in old.files_of(IMAGE).values()}
        return files - images - {*snapshot.files.values()}

    async def _store_file(self, role: str, file: StoredFile, known: KnownPages) -> None:
        if not await self._snapshots.source.is_published(file):
            # All owners share an image, so it must not take pages from one owner's files.
            await self._writer.write(role, file, KnownPages() if role == IMAGE else known)
