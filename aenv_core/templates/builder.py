"""One build: its base, its steps, and the finishing touches."""

import functools
import stat
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Literal

from aenv_core.guest.client import Guest, archive_entry, once
from aenv_core.model.recipe import FromImage, Recipe
from aenv_core.model.snapshot import IMAGE, Snapshot, StartSettings
from aenv_core.model.template import Build
from aenv_core.templates.accounts import STANDARD_USER, ensure_account
from aenv_core.templates.logs import BuildLog
from aenv_core.templates.steps import Change, change_of, describe, make_workdir
from aenv_core.templates.uploads import Uploads
from aenv_core.templates.workshop import Make, Workshop, digest


class Builder:
    def __init__(
        self,
        build: Build,
        recipe: Recipe,
        workshop: Workshop,
        uploads: Uploads,
        log: BuildLog,
        held: ExitStack,
    ) -> None:
        """No snapshot that it makes or uses is collected until `held` closes."""
        self._held = held
        self._owner = build.template.owner
        self._resources = build.resources
        self._recipe = recipe
        self._workshop = workshop
        self._find_upload = functools.partial(uploads.path, self._owner)
        self._log = log
        self.position: int | Literal["base", "finalize"] = "base"

    async def run(
        self, resolve: Callable[[str], Awaitable[Snapshot]], ready_seconds: float
    ) -> Snapshot:
        recipe = self._recipe
        self._log.say(f"FROM {recipe.base.reference}")
        if isinstance(recipe.base, FromImage):
            snapshot = await self._from_image(recipe.base)
        else:
            snapshot = await resolve(recipe.base.reference)
        for index, step in enumerate(recipe.steps):
            self.position = index + 1
            self._log.say(f"[{index + 1}/{len(recipe.steps)}] {describe(step)}")
            change = change_of(step, snapshot.start, self._find_upload, self._log.output)
            snapshot = await self._apply(snapshot, step, change, force=self._is_forced(index))
        self.position = "finalize"
        self._log.say("Finishing")
        provide_user = Change(snapshot.start, lambda guest: ensure_account(guest, STANDARD_USER))
        snapshot = await self._apply(snapshot, "account", provide_user, force=False)
        starts = recipe.start_command or recipe.ready_command or snapshot.start.start_command
        if starts or self._workshop.template_format:
            snapshot = await self._with_start(snapshot, ready_seconds)
        return snapshot

    def _is_forced(self, index: int) -> bool:
        return self._recipe.rebuild_from is not None and index >= self._recipe.rebuild_from

    async def _apply(self, parent: Snapshot, what: object, change: Change, force: bool) -> Snapshot:
        # The key names the parent's own id, so a step that runs again outdates all after it.
        make = functools.partial(
            self._workshop.apply, self._owner, parent, change, self._resources, self._held
        )
        return await self._cached(digest(parent.id, what), make, force)

    async def _cached(self, key: str, make: Make, force: bool) -> Snapshot:
        return await self._workshop.cached(self._owner, key, make, self._log.say, self._held, force)

    async def _from_image(self, base: FromImage) -> Snapshot:
        image = await self._workshop.images.resolve(base.reference, base.login, self._log.say)
        disk = await self._workshop.image_disk(image, self._log.say)
        start = StartSettings(image.user or "root", image.workdir, dict(sorted(image.env.items())))
        bare = Snapshot(disk.id, {IMAGE: disk}, start, self._workshop.vmm)

        async def prepare(guest: Guest) -> None:
            await make_workdir(guest, start.workdir or "/", "0")
            if not await guest.files.find("/etc/mtab"):  # Docker adds it too
                link = archive_entry("/etc/mtab", stat.S_IFLNK, 0, target="/proc/mounts")
                await guest.unpack(once(link), "0")

        what = (start, bare.vmm, self._resources.disk_mb)
        return await self._apply(bare, what, Change(start, prepare), force=False)

    async def _with_start(self, parent: Snapshot, ready_seconds: float) -> Snapshot:
        start, recipe = parent.start, self._recipe
        if recipe.start_command:
            start = replace(start, start_command=recipe.start_command, ready_command=None)
        start = replace(start, ready_command=recipe.ready_command or start.ready_command)
        cold = replace(parent, start=start)

        workshop, log = self._workshop, self._log
        warn = functools.partial(log.say, level="warn")

        async def make() -> Snapshot:
            async with workshop.bench():
                log.say("Running the start and ready commands" if any(commands) else "Booting")
                return await workshop.warm_up(
                    self._owner, cold, self._resources, ready_seconds, self._held, warn, log.output
                )

        commands = start.start_command, start.ready_command
        saving = workshop.template_format or workshop.saves_memory
        key = digest(parent.id, commands, self._resources, saving)
        return await self._cached(key, make, self._is_forced(len(recipe.steps)))
