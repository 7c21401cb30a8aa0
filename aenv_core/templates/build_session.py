"""Makes one build's snapshots, each from a parent, through the step cache."""

import functools
import logging
import stat
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass

from aenv_core.guest.client import Guest, archive_entry, once
from aenv_core.guest.scripts import Log
from aenv_core.images.image import Image
from aenv_core.model.machine import Resources
from aenv_core.model.recipe import FromImage
from aenv_core.model.snapshot import Snapshot, StartSettings, image_role
from aenv_core.templates.copying.placing import ensure_folder
from aenv_core.templates.engine import BuildEngine, cache_key
from aenv_core.templates.logs import BuildLog
from aenv_core.templates.steps import StepEffect

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuildSession:
    """One build's owner, size and log. The build's snapshots are held until `held` closes."""

    owner: str
    resources: Resources
    engine: BuildEngine
    log: BuildLog
    held: ExitStack

    async def apply(
        self,
        parent: Snapshot,
        what: object,
        change: StepEffect,
        force: bool,
        *,
        is_quiet: bool = False,
    ) -> Snapshot:
        """`what` goes into the cache key. With `is_quiet`, the log does not mention the cache."""
        make = functools.partial(
            self.engine.apply, self.owner, parent, change, self.resources, self.held
        )
        log: Log = logger.debug if is_quiet else self.log.say
        # The key names the parent's own id, so a step that runs again outdates all after it.
        key = cache_key(parent.id, what)
        return await self.engine.cached(self.owner, key, make, log, self.held, force)

    @asynccontextmanager
    async def reader_guest(self, snapshot: Snapshot) -> AsyncIterator[Guest]:
        """A guest for a step to read from. It takes no build slot: that wait could deadlock."""
        async with self.engine.build_guest(snapshot, self.resources) as instance:
            yield instance.guest

    async def look_up(self, base: FromImage) -> Image:
        return await self.engine.images.resolve(base.reference, base.login, self.log.say)

    async def start_from(self, image: Image) -> Snapshot:
        disks = await self.engine.image_disks.stack(image, self.log.say, self.held)
        disks = disks or [await self.engine.image_disk(image, self.log.say)]
        files = {image_role(depth): disk for depth, disk in enumerate(disks)}
        start = StartSettings(image.user or "root", image.workdir, dict(sorted(image.env.items())))
        bare = Snapshot(disks[0].id, files, start, self.engine.vmm)

        async def prepare(guest: Guest) -> None:
            await ensure_folder(guest, start.workdir or "/", "0")
            if not await guest.files.find("/etc/mtab"):  # Docker adds it too
                link = archive_entry("/etc/mtab", stat.S_IFLNK, 0, target="/proc/mounts")
                await guest.files.unpack(once(link), "0")

        what = (start, bare.vmm, self.resources.disk_mb)
        return await self.apply(bare, what, StepEffect(start, prepare), force=False)

    async def warm_up(self, cold: Snapshot, force: bool) -> Snapshot:
        """Runs the start and ready commands of `cold`, and saves the memory if that is possible."""
        engine, log = self.engine, self.log
        commands = cold.start.start_command, cold.start.ready_command
        warn = functools.partial(log.say, level="warn")

        async def make() -> Snapshot:
            async with engine.build_slot():
                log.say("Running the start and ready commands" if any(commands) else "Booting")
                return await engine.warm_up(
                    self.owner, cold, self.resources, self.held, warn, log.output
                )

        saving = engine.template_format or engine.saves_memory
        key = cache_key(cold.id, commands, self.resources, saving)
        return await engine.cached(self.owner, key, make, log.say, self.held, force)
