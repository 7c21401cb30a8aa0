"""Pause, resume and rollback: the operations that change what runs under one sandbox id."""

import asyncio
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from aenv_core.clock import Clock
from aenv_core.machines.admission import Admission
from aenv_core.machines.instances import Instances, StartTerms
from aenv_core.machines.saver import Saver
from aenv_core.machines.supply import Supply
from aenv_core.model.episode import Phase
from aenv_core.model.errors import AenvError, ConflictError, SandboxPausedError, UnsupportedError
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import Lifecycle, Pause, Resumption, Sandbox, Tier
from aenv_core.model.snapshot import Snapshot
from aenv_core.sandboxes.lifecycle import SandboxLifecycle, load_of
from aenv_core.sandboxes.live import LiveSandbox, NotPausedError, exclusive, waking
from aenv_core.sandboxes.rows import SandboxRows, needs_more_quota
from aenv_core.sandboxes.states import Frozen, Operation, Running
from aenv_core.sandboxes.tiers import Tiers
from aenv_core.sandboxes.volumes import refuse_writer


@dataclass(eq=False, repr=False)
class Pausing:
    _lifecycle: SandboxLifecycle
    _rows: SandboxRows
    _instances: Instances
    _admission: Admission
    _saver: Saver
    _supply: Supply
    _tiers: Tiers
    _clock: Clock

    async def pause(self, sandbox: LiveSandbox, *, memory: bool, wait_for: Tier) -> bool:
        """False if the sandbox was paused already. If it cannot reach the tier, it runs on."""
        if not await self.freeze(sandbox, memory=memory):
            return False
        try:
            await self._tiers.reach(sandbox, wait_for)
        except NotPausedError:
            pass  # someone has resumed the sandbox since
        except AenvError:
            with suppress(AenvError):  # the sandbox's record then says why
                await self._undo_pause(sandbox)
            raise
        return True

    @exclusive
    async def freeze(self, sandbox: LiveSandbox, *, memory: bool, displace: bool = False) -> bool:
        """False if paused already. `displace` is for a pause that nobody asked for: see `moves`."""
        state, record = sandbox.state, sandbox.record
        until = None if displace else self._end_of_retention(record.lifecycle)
        if state.pause and state.pause.is_displaced and not displace:
            asked_for = replace(state.pause, expires_at=until, is_displaced=False)
            await self._lifecycle.amend(sandbox, record, asked_for)
            return True
        if not isinstance(state, Running):
            return False
        paused = SandboxPausedError(sandbox.id)
        sandbox.close_access(paused)
        try:
            await sandbox.refresh_totals()
            await state.instance.freeze(paused)
            for member in sandbox.members:
                member.forget_commands()
            now = self._clock.now()
            pause = Pause(Tier.FROZEN, now, memory, expires_at=until, is_displaced=displace)
            frozen = Frozen(pause, state.instance)
            await self._lifecycle.apply(sandbox, "pause", frozen, sandbox.record)
        except (Exception, asyncio.CancelledError):
            await state.instance.thaw_or_lose()
            sandbox.open_access()
            raise
        return True

    @exclusive
    async def set_retention(self, sandbox: LiveSandbox, seconds: float | None) -> Sandbox:
        record, pause = sandbox.record, sandbox.state.pause
        lifecycle = replace(record.lifecycle, retention_seconds=seconds)
        pause = pause and replace(pause, expires_at=self._end_of_retention(lifecycle))
        await self._lifecycle.amend(sandbox, replace(record, lifecycle=lifecycle), pause)
        return sandbox.record

    def _end_of_retention(self, lifecycle: Lifecycle) -> datetime | None:
        seconds = lifecycle.retention_seconds
        return None if seconds is None else self._clock.now() + timedelta(seconds=seconds)

    def _with_lifetime(self, record: Sandbox, lifetime: timedelta) -> Sandbox:
        return replace(record, expires_at=self._clock.now() + lifetime)

    @waking
    async def resume(
        self, sandbox: LiveSandbox, request: Resumption, lifetime: timedelta
    ) -> tuple[Sandbox, bool]:
        """The flag is False if the sandbox ran already. It then gets at least that lifetime."""
        earlier, pause = sandbox.record, sandbox.state.pause
        size = self._admission.shape(earlier.resources, request.cpus, request.memory_mb)
        boots = pause is not None and not (request.memory and pause.keeps_memory)
        record = self._with_lifetime(earlier, lifetime)
        if on_timeout := request.on_timeout:
            record = replace(record, lifecycle=replace(record.lifecycle, on_timeout=on_timeout))
        if boots:
            record = replace(record, resources=size)
        elif size != record.resources:
            if not (obstacle := self._obstacle_to_resizing(record.resources, size)):
                grown = replace(record, resources=size).sizes
                self._admission.require_room_to_grow(grown, load_of(sandbox))
            elif pause:
                raise UnsupportedError(f"{obstacle}: resume it without its memory")
            else:  # E2B's clients name a size in case the sandbox is paused, and expect no refusal
                size = record.resources
        if pause:
            await self._resume_paused(sandbox, record, memory=not boots)
        else:
            record = replace(record, expires_at=max(record.expires_at, earlier.expires_at))
            if record != earlier:
                with sandbox.recording_failure("renewal"):
                    await self._lifecycle.update(sandbox, record)
        if size != record.resources:
            await self._resize(sandbox, size)
        return sandbox.record, pause is not None

    @waking
    async def wake_for_traffic(self, sandbox: LiveSandbox, lifetime: timedelta) -> None:
        if pause := sandbox.state.pause:
            if not pause.keeps_memory:  # a stray request must not boot the sandbox
                raise SandboxPausedError(sandbox.id)
            await self._resume_paused(sandbox, self._with_lifetime(sandbox.record, lifetime))

    @waking
    async def resume_if_displaced(self, sandbox: LiveSandbox) -> None:
        if sandbox.record.is_displaced:
            await self._undo_pause(sandbox)

    @waking
    async def _undo_pause(self, sandbox: LiveSandbox) -> None:
        """Resume the sandbox with the time that it had left, unless that would take a boot."""
        state, record = sandbox.state, sandbox.record
        if state.pause and (state.pause.keeps_memory or state.instance):
            time_left = record.expires_at - state.pause.since
            await self._resume_paused(sandbox, self._with_lifetime(record, time_left))

    @exclusive
    async def _resume_paused(
        self, sandbox: LiveSandbox, record: Sandbox, *, memory: bool = True
    ) -> None:
        state = sandbox.state
        try:
            with sandbox.recording_failure("resume"), ExitStack() as held:
                if not isinstance(state, Frozen):
                    saved = state.snapshot if memory else state.snapshot.without_memory()
                    await self._restore(sandbox, "restore", saved, record)
                elif memory:
                    await self._resume_frozen(sandbox, state, record, held)
                else:
                    saved = await sandbox.save(self._saver, held, memory=False, durable=False)
                    await self._restore(sandbox, "restore", saved, record)
        except AenvError as error:
            await self._lifecycle.note_problem(sandbox, error)
            raise
        sandbox.require_alive()

    async def _resume_frozen(
        self, sandbox: LiveSandbox, state: Frozen, record: Sandbox, held: ExitStack
    ) -> None:
        """Thaw, unless the programs would see too long a pause that a restore would hide."""
        should_save, obstacle = await self._tiers.should_save_at_resume(state)
        if should_save:
            try:
                saved = await sandbox.save(self._saver, held, memory=True, durable=False)
                await self._restore(sandbox, "restore", saved, record)
                return
            except AenvError as error:
                sandbox.require_alive()
                obstacle = str(error)
        await self._lifecycle.apply(sandbox, "thaw", Running(state.instance), record)
        await state.instance.thaw_or_lose()
        sandbox.open_access()
        if obstacle and not sandbox.has_ended:
            seconds = self._clock.seconds_since(state.pause.since)
            words = f"Its programs' clocks counted a pause of {seconds:.0f} s: {obstacle}"
            sandbox.log.note("warn", words, event="pause counted")

    def _obstacle_to_resizing(self, now: Resources, wanted: Resources) -> str | None:
        if not self._instances.capabilities.resizes:
            return f"a sandbox on {self._instances.vmm_name} changes size only as it boots"
        if wanted.memory_mb < now.memory_mb:
            return "a sandbox's memory shrinks only as it boots"
        return None

    async def _resize(self, sandbox: LiveSandbox, resources: Resources) -> None:
        """The record goes first, so that a crash cannot leave more memory than a restore allows."""
        earlier, instance = sandbox.record, sandbox.state.instance
        assert instance
        await self._lifecycle.update(sandbox, replace(earlier, resources=resources))
        try:
            await instance.resize(resources)
        except AenvError:
            await self._lifecycle.update(sandbox, earlier)
            raise

    @waking
    async def rollback(
        self, sandbox: LiveSandbox, snapshot: Snapshot, resources: Resources, lifetime: timedelta
    ) -> Sandbox:
        """`lifetime` applies only if the sandbox is paused."""
        refuse_writer(sandbox.record, "rolled back")
        own, saved = sandbox.record.group, snapshot.group
        if (own and own.layouts) != (saved and saved.layouts):
            raise ConflictError("the snapshot has other members than the sandbox")
        if sandbox.record.phase == Phase.VERIFIER:
            raise ConflictError("the sandbox is being graded: end its verifier's phase first")
        record = replace(sandbox.record, resources=resources, storage_error=None, group=saved)
        record = replace(record, volumes=snapshot.volumes)
        if sandbox.state.pause:
            record = self._with_lifetime(record, lifetime)
        await sandbox.refresh_totals()
        with sandbox.recording_failure("rollback"):
            await self._restore(sandbox, "roll back", snapshot, record)
        sandbox.require_alive()
        return sandbox.record

    async def _restore(
        self, sandbox: LiveSandbox, operation: Operation, snapshot: Snapshot, record: Sandbox
    ) -> None:
        """Run the sandbox on a new instance. Any old one ends only once the new one is recorded."""
        asked_at = self._clock.now()
        if needs_more_quota(sandbox.record, replace(record, pause=None)):
            await self._rows.require_quota(record.owner, record.sizes, record.id)

        def require_ownership() -> None:
            """A guest runs before it is recorded, so the epoch would stop a copy too late."""
            sandbox.require_alive()
            self._rows.lease.require()

        # A pause's save is restored only once, so there is nobody to share its pages with.
        sharing_key = record.owner if operation == "roll back" else None
        async with self._supply.instance(
            self._supply.queue_ticket(record.owner),
            snapshot,
            record.resources,
            StartTerms(record.egress_in_force, require_ownership, sharing_key),
            replacing=load_of(sandbox),
        ) as instance:
            if sandbox.state.pause:  # a slow restore is not taken from the sandbox's lifetime
                delay = self._clock.now() - asked_at
                record = replace(record, expires_at=record.expires_at + delay)
            try:
                record = replace(record, started_by=instance.started_by)
                await self._lifecycle.apply(sandbox, operation, Running(instance), record)
            except BaseException:
                self._instances.end(instance)
                raise
