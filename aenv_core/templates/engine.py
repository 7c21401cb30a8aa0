"""What all builds share: images as disks, the step cache, and guests to run steps in."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace

from aenv_core.catalog import snapshots as queries
from aenv_core.catalog.database import Catalog
from aenv_core.flights import SingleFlight
from aenv_core.guest.scripts import Log, run_script, start_template
from aenv_core.images.image import Image
from aenv_core.images.service import Images
from aenv_core.machines.admission import Admission
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import Instances
from aenv_core.machines.saver import Saver
from aenv_core.machines.trust import trust_in_java
from aenv_core.model.errors import AenvError, CannotSaveError, UnsupportedError
from aenv_core.model.machine import Resources
from aenv_core.model.snapshot import EXT4, PRIVATE, STARTED, TEMPLATE, Snapshot, StoredFile
from aenv_core.settings.workloads import TemplateSettings
from aenv_core.snapshots.service import Draft, SnapshotService
from aenv_core.templates.image_disks import ImageDisks
from aenv_core.templates.steps import StepEffect

MakeSnapshot = Callable[[], Awaitable[Snapshot]]

_SHELL_SECONDS = 30
# On a host where no save restores, creates should mostly just boot.
_RENEWAL_SECONDS = 600

logger = logging.getLogger(__name__)


def cache_key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclass(eq=False)
class BuildEngine:
    """Runs the steps of all builds on a node. Identical steps of concurrent builds run once."""

    _catalog: Catalog
    _snapshots: SnapshotService
    images: Images
    _instances: Instances
    _admission: Admission
    _saver: Saver
    _settings: TemplateSettings

    def __post_init__(self) -> None:
        self.vmm = self._instances.vmm_name
        self.saves_memory = not self._saver.cannot_save_memory
        self.template_format = self._instances.capabilities.template_format
        self._build_slots = asyncio.Semaphore(self._settings.max_parallel_builds)
        # A create must not wait behind builds.
        self._resize_slots = asyncio.Semaphore(self._settings.max_parallel_builds)
        max_disks = self._instances.capabilities.max_image_disks
        self.image_disks = ImageDisks(self._snapshots, max_disks, self.build_slot)
        self._pulls: SingleFlight[StoredFile] = SingleFlight()
        self._steps: SingleFlight[Snapshot] = SingleFlight()
        self._renew_after: dict[str, float] = {}

    async def image_disk(self, image: Image, log: Log) -> StoredFile:
        async def find_or_pull() -> StoredFile:
            if file := await self._catalog.run(queries.find_image, image.key, self._snapshots.node):
                if await self._snapshots.is_available(file):
                    return file
                await self._catalog.run(queries.forget_image, file.id)
            draft = self._snapshots.volume.private / self._snapshots.volume.new_name()
            try:
                async with self.build_slot():
                    await self.images.write_disk(image, draft, log)
                return await self._snapshots.seal(Draft(draft, image.format), image.key)
            finally:
                await asyncio.to_thread(draft.unlink, missing_ok=True)

        return await self._pulls.join(image.key, find_or_pull)

    async def cached(
        self, owner: str, key: str, make: MakeSnapshot, log: Log, held: ExitStack, force: bool
    ) -> Snapshot:
        """The snapshot that this owner has under the key, or else a new one."""

        async def make_and_keep() -> Snapshot:
            snapshot = await make()
            await self._catalog.run(queries.set_step, owner, key, self._snapshots.node, snapshot.id)
            return snapshot

        async def find_or_make() -> Snapshot:
            snapshot = await self._catalog.run(queries.find_step, owner, key, self._snapshots.node)
            if snapshot and all(
                [await self._snapshots.is_available(file) for file in snapshot.files.values()]
            ):
                log("Using the cache")
                return snapshot
            return await make_and_keep()

        if (owner, key, force) in self._steps:
            log("Waiting for the same step in another build")
        work = make_and_keep if force else find_or_make
        snapshot = await self._steps.join((owner, key, force), work)
        held.enter_context(self._snapshots.hold(snapshot))
        return snapshot

    @asynccontextmanager
    async def build_slot(self) -> AsyncIterator[None]:
        """Waits for one of the `templates.max_parallel_builds` slots."""
        async with self._build_slots:
            self._admission.require_disk()
            yield

    @asynccontextmanager
    async def build_guest(
        self, snapshot: Snapshot, resources: Resources
    ) -> AsyncIterator[Instance]:
        instance = await self._instances.start(snapshot, resources, building=True)
        try:
            yield instance
        finally:
            self._instances.end(instance)

    async def apply(
        self,
        owner: str,
        parent: Snapshot,
        change: StepEffect,
        resources: Resources,
        held: ExitStack,
    ) -> Snapshot:
        """Runs a step in a new guest, so that what the step leaves running ends with the step."""
        result = replace(parent, start=change.start)
        if not change.work:
            return await self._snapshots.add(owner, result, {}, held, parents=[parent.id])
        async with self.build_slot(), self.build_guest(parent, resources) as instance:
            await change.work(instance.guest)
            await trust_in_java(instance.guest, self._instances.network.guest_setup)
            if instance.lost:  # as by a failed read, which the step itself may have ignored
                raise AenvError(f"the sandbox ended: {instance.lost}")
            instance.abandon()
            await instance.machine.stop(keep_disk=True)
            # A build from a sandbox's snapshot writes to the sandbox's own disk.
            drafts = {PRIVATE if PRIVATE in parent.files else TEMPLATE: Draft(instance.disk, EXT4)}
            return await self._snapshots.add(owner, result, drafts, held, parents=[parent.id])

    async def warm_up(
        self,
        owner: str,
        cold: Snapshot,
        resources: Resources,
        held: ExitStack,
        warn: Log,
        output: Log | None = None,
    ) -> Snapshot:
        """Runs the start command, and returns `cold` with the memory, if that can be saved."""
        ready_seconds = self._settings.ready_timeout_seconds
        instance, warm = await self._instances.start(cold, resources), None
        try:
            await start_template(instance.guest, cold.start, ready_seconds, output, warn)
            if self.template_format:  # so that clones share a shell's pages, and read none
                with suppress(AenvError, TimeoutError):
                    async with asyncio.timeout(_SHELL_SECONDS):
                        await run_script(instance.guest, "/bin/true", "a shell")
            try:
                if cold.start.start_command or self.template_format:
                    warm = await self._saver.save(
                        instance, owner, cold, held, memory_of=resources, disk_role=STARTED
                    )
            except (CannotSaveError, UnsupportedError) as error:
                warn(f"The start command will run at every boot, because {error}")
        finally:
            self._instances.end(instance)
        if instance.storage_error:  # the saved guest may have seen the failed read
            raise AenvError(f"the sandbox ended: {instance.storage_error}")
        return warm or await self._snapshots.add(owner, cold, {}, held, parents=[cold.id])

    async def for_size(
        self, owner: str, template: Snapshot, resources: Resources, held: ExitStack
    ) -> Snapshot:
        """`template`, or one saved anew if this node cannot restore its memory at this size."""
        formats = {file.format for file in template.memory.values()}
        fits = template.resources == resources and self.template_format in formats
        unrestorable = self._instances.unrestorable
        is_usable = (fits or not self.template_format) and template.id not in unrestorable
        if is_usable or not template.is_warm_template:
            return template

        async def boot_and_save() -> Snapshot:
            async with self._resize_slots:
                cold = template.without_memory()
                return await self.warm_up(owner, cold, resources, held, logger.warning)

        key = cache_key(template.id, resources, self.template_format)
        own = await self.cached(owner, key, boot_and_save, logger.debug, held, force=False)
        if own.id in unrestorable and time.monotonic() > self._renew_after.get(key, 0):
            self._renew_after[key] = time.monotonic() + _RENEWAL_SECONDS
            return await self.cached(owner, key, boot_and_save, logger.debug, held, force=True)
        return own
