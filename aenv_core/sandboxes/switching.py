"""Pause, resume and rollback: the changes of what runs under one sandbox id."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from aenv_core.model.errors import AenvError, SandboxPausedError, SandboxRolledBackError
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import Pause, Sandbox, SandboxState, Tier
from aenv_core.model.snapshot import Snapshot
from aenv_core.sandboxes.capture import Capture
from aenv_core.sandboxes.instances import Instances
from aenv_core.sandboxes.resident import Resident
from aenv_core.sandboxes.roster import Roster, load_of
from aenv_core.sandboxes.supply import Supply
from aenv_core.sandboxes.tiers import NotPausedError, Tiers

T = TypeVar("T")


def _running(record: Sandbox, lifetime: timedelta) -> Sandbox:
    expires_at = datetime.now(UTC) + lifetime
    return replace(record, state=SandboxState.RUNNING, pause=None, expires_at=expires_at)


class Switching:
    def __init__(
        self, roster: Roster, instances: Instances, capture: Capture, supply: Supply, tiers: Tiers
    ) -> None:
        self._capture = capture
        self._roster = roster
        self._instances = instances
        self._supply = supply
        self._tiers = tiers

    async def pause(self, resident: Resident, *, memory: bool, wait_for: Tier) -> bool:
        """If it cannot reach that tier, it runs on."""

        async def pause_and_wait() -> bool:
            if not await self._roster.operate(resident, lambda: self.freeze(resident, memory)):
                return False
            try:
                await self._tiers.reach(resident, wait_for)
            except NotPausedError:
                pass  # someone has resumed it since
            except AenvError:
                with suppress(AenvError):  # its record then says why
                    await self._wake(resident, lambda: self._undo_pause(resident))
                raise
            return True

        return await self._roster.operations.finish(pause_and_wait())

    async def freeze(self, resident: Resident, memory: bool) -> bool:
        """Within an operation."""
        instance = resident.instance
        if resident.record.pause or not instance:
            return False
        paused = SandboxPausedError(resident.record.id)
        resident.stop_running(paused)
        try:
            await instance.freeze(paused)
            pause = Pause(Tier.FROZEN, datetime.now(UTC), memory)
            record = replace(resident.record, state=SandboxState.PAUSED, pause=pause)
            await self._roster.change(resident, record)
        except (Exception, asyncio.CancelledError):
            await instance.thaw_or_lose()
            resident.begin_running()
            raise
        self._tiers.schedule(resident)
        self._roster.announce(record)
        return True

    async def _undo_pause(self, resident: Resident) -> None:
        pause = resident.record.pause
        if pause and (pause.keeps_memory or resident.instance):  # or only a boot is left
            record = _running(resident.record, resident.record.expires_at - pause.since)
            await self._continue(resident, record, memory=True)

    async def _wake(self, resident: Resident, work: Callable[[], Awaitable[T]]) -> T:
        async def counted() -> T:
            try:
                return await self._roster.operate(resident, work)
            finally:
                resident.wakers -= 1

        resident.wakers += 1
        return await self._roster.operations.finish(counted())

    async def resume(
        self, resident: Resident, lifetime: timedelta, *, memory: bool
    ) -> tuple[Sandbox, bool]:
        """A sandbox that runs gets at least that lifetime."""

        async def resume() -> tuple[Sandbox, bool]:
            pause = resident.record.pause
            if not pause:
                record = _running(resident.record, lifetime)
                if record.expires_at > resident.record.expires_at:
                    await self._roster.change(resident, record)
                return resident.record, False
            record = _running(resident.record, lifetime)
            await self._continue(resident, record, memory=memory and pause.keeps_memory)
            return resident.record, True

        return await self._wake(resident, resume)

    async def wake_for_traffic(self, resident: Resident, lifetime: timedelta) -> None:
        async def resume() -> None:
            if pause := resident.record.pause:
                if not pause.keeps_memory:  # a stray request must not boot it
                    raise SandboxPausedError(resident.record.id)
                await self._continue(resident, _running(resident.record, lifetime), memory=True)

        await self._wake(resident, resume)

    async def _continue(self, resident: Resident, record: Sandbox, *, memory: bool) -> None:
        try:
            if not resident.instance:
                saved = resident.snapshot if memory else resident.snapshot.without_memory()
                await self._replace_instance(resident, record, saved)
            elif memory:
                await self._roster.change(resident, record)
                await resident.instance.thaw_or_lose()
            else:
                with ExitStack() as held:
                    saved = await resident.save(self._capture, held, memory=False, durable=False)
                    await self._replace_instance(resident, record, saved)
        except AenvError as error:
            await self._tiers.note_problem(resident, error)
            raise
        self._run(resident)

    async def rollback(
        self, resident: Resident, snapshot: Snapshot, resources: Resources, lifetime: timedelta
    ) -> Sandbox:
        """`lifetime` is for one that is paused. What it was goes only once the new one answers."""

        async def roll_back() -> Sandbox:
            record = replace(resident.record, resources=resources)
            if record.pause:
                record = _running(record, lifetime)
            await self._replace_instance(resident, record, snapshot)
            self._run(resident)
            return resident.record

        return await self._wake(resident, roll_back)

    async def _replace_instance(
        self, resident: Resident, record: Sandbox, snapshot: Snapshot
    ) -> None:
        earlier, asked_at = resident.instance, datetime.now(UTC)
        async with self._supply.instance(
            snapshot, record.resources, record.egress, replacing=load_of(resident)
        ) as instance:
            if resident.record.pause:  # a slow restore is not taken from its time
                expires_at = record.expires_at + (datetime.now(UTC) - asked_at)
                record = replace(record, expires_at=expires_at)
            try:
                record = replace(record, started_by=instance.started_by)
                await self._roster.move(resident, record, instance.snapshot, instance)
            except BaseException:
                self._instances.end(instance)
                raise
        if earlier:
            gone = SandboxRolledBackError(record.id)
            resident.stop_running(gone)
            self._instances.end(earlier, gone)

    def _run(self, resident: Resident) -> None:
        self._roster.require_alive(resident)
        self._tiers.schedule(resident)
        resident.begin_running()
        self._roster.announce(resident.record)
