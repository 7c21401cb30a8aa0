"""This node's sandboxes. A record changes in the catalog first, and one operation at a time."""

import asyncio
import logging
import operator
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from aenv_core.catalog import quotas
from aenv_core.catalog import sandboxes as queries
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.sandboxes import DisownedError, PlacedSandbox
from aenv_core.host.tasks import Tasks
from aenv_core.model.errors import (
    AenvError,
    SandboxNotFoundError,
    SandboxPausedError,
    UnavailableError,
)
from aenv_core.model.keys import ADMIN
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import EventKind, LifecycleEvent, Sandbox, SandboxState
from aenv_core.model.snapshot import Snapshot
from aenv_core.sandboxes.admission import Load
from aenv_core.sandboxes.instance import Instance
from aenv_core.sandboxes.instances import Instances
from aenv_core.sandboxes.journal import Journals
from aenv_core.sandboxes.lease import Lease
from aenv_core.sandboxes.resident import Resident

P = ParamSpec("P")
T = TypeVar("T")

_CLOSING_SECONDS = 10
_RETRY_SECONDS = 10

logger = logging.getLogger(__name__)


def _placed(
    record: Sandbox, snapshot: Snapshot, instance: Instance | None, epoch: int = 1
) -> PlacedSandbox:
    if not instance:
        return PlacedSandbox(record, snapshot.id, None, None, None, epoch)
    machine = instance.id, instance.slot.index, instance.origin_id
    return PlacedSandbox(record, snapshot.id, *machine, epoch)


def _grows(earlier: Sandbox, later: Sandbox) -> bool:
    """Whether it would use more of its key's limits."""
    if later.pause:
        return False
    old, new = earlier.resources, later.resources
    was_counted = not earlier.pause or earlier.is_displaced
    return not was_counted or new.cpus > old.cpus or new.memory_mb > old.memory_mb


def load_of(resident: Resident) -> Load:
    return Load.of(resident.record.resources) if resident.instance else Load()


class Roster:
    def __init__(
        self,
        catalog: Catalog,
        instances: Instances,
        lease: Lease,
        notify: Callable[[LifecycleEvent], None],
        expire: Callable[[Resident], None],
    ) -> None:
        self._catalog = catalog
        self._instances = instances
        self.lease = lease
        self._notify = notify
        self._expire = expire
        self._residents: dict[str, Resident] = {}
        self.journals = Journals()
        self.load = self.running_load = Load()
        """With and without the frozen."""
        self.operations = Tasks()
        """Work that gets time to finish when the server stops."""
        self.errands = Tasks()

    def all(self) -> Collection[Resident]:
        return self._residents.values()

    def find(self, sandbox_id: str, owner: str | None = None) -> Resident:
        resident = self._residents.get(sandbox_id)
        if not resident or owner not in (None, resident.record.owner):
            raise SandboxNotFoundError(sandbox_id)
        return resident

    async def run(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """For queries that change this node's rows."""
        try:
            return await self._catalog.run(query, *args, **kwargs)
        except UnavailableError:
            self.lease.doubts += 1
            raise

    async def require_quota(self, owner: str, resources: Resources, replacing: str = "") -> None:
        """Spares a start whose record would be refused."""
        if owner != ADMIN:
            await self._catalog.run(quotas.require_room, owner, resources, replacing)

    async def require_quota_to_become(self, resident: Resident, record: Sandbox) -> None:
        if _grows(resident.record, record):
            await self.require_quota(record.owner, record.resources, record.id)

    async def add(self, record: Sandbox, instance: Instance) -> Resident:
        """A failure ends the instance."""
        try:
            await self.run(queries.add, _placed(record, instance.snapshot, instance))
        except BaseException:
            self._instances.end(instance)
            self.operations.spawn(self.forget(record))
            raise
        self.announce("started", record)
        return self.admit(record, instance.snapshot, instance)

    def admit(
        self, record: Sandbox, snapshot: Snapshot, instance: Instance | None, epoch: int = 1
    ) -> Resident:
        journal = self.journals.of(record.id, record.owner)
        resident = Resident(record, snapshot, instance, journal, epoch)
        self._residents[record.id] = resident
        self._count(resident, operator.add)
        resident.begin_running()
        self._schedule_expiry(resident)
        self._watch(resident)
        return resident

    def _count(self, resident: Resident, step: Callable[[Load, Load], Load]) -> None:
        self.load = step(self.load, load := load_of(resident))
        if not resident.record.pause:
            self.running_load = step(self.running_load, load)

    async def operate(self, resident: Resident, work: Callable[[], Awaitable[T]]) -> T:
        """Do it in its turn, and to its end even if the caller leaves."""

        async def in_turn() -> T:
            async with resident.changing:
                self.require_alive(resident)
                try:
                    return await work()
                except AenvError:
                    self.require_alive(resident)  # its end is the true cause
                    raise

        return await self.operations.finish(in_turn())

    @staticmethod
    def require_alive(resident: Resident) -> None:
        if resident.has_ended:
            lost = resident.instance.lost if resident.instance else None
            raise SandboxNotFoundError(resident.record.id, lost)

    def require_own(self, resident: Resident) -> None:
        """A restore runs before it is recorded, so the epoch alone would stop a copy too late."""
        self.require_alive(resident)
        self.lease.require()

    async def set_expiry(
        self, resident: Resident, lifetime: timedelta, *, only_extend: bool = False
    ) -> Sandbox:
        async def move_expiry() -> Sandbox:
            if resident.record.pause:
                raise SandboxPausedError(resident.record.id)
            expires_at = datetime.now(UTC) + lifetime
            if not only_extend or expires_at > resident.record.expires_at:
                await self.change(resident, replace(resident.record, expires_at=expires_at))
            return resident.record

        return await self.operate(resident, move_expiry)

    async def change(self, resident: Resident, record: Sandbox) -> None:
        await self.move(resident, record, resident.snapshot, resident.instance)

    async def move(
        self, resident: Resident, record: Sandbox, snapshot: Snapshot, instance: Instance | None
    ) -> None:
        """Within an operation. The caller ends the instance that is left over either way."""
        placed = _placed(record, snapshot, instance, resident.epoch)
        try:
            await self.run(queries.change, placed, _grows(resident.record, record))
        except DisownedError:
            self.disown(resident)
        self.require_alive(resident)
        earlier = resident.instance
        if instance in (earlier, None):  # a read may have failed since the caller took the record
            record = replace(record, storage_error=resident.record.storage_error)
        self._count(resident, operator.sub)
        resident.record, resident.instance = record, instance
        resident.started_from(snapshot)
        self._count(resident, operator.add)
        if resident.running:
            resident.running.record = record
        self._schedule_expiry(resident)
        if instance is not earlier:
            if earlier:
                earlier.on_lost = None
            self._watch(resident)

    def _watch(self, resident: Resident) -> None:
        def lose(cause: str) -> None:
            logger.warning("Sandbox %s ended: %s", resident.record.id, cause)
            self.end_unasked(resident, cause)

        if instance := resident.instance:
            instance.on_lost = lose
            instance.on_storage_error = partial(self._note_storage_error, resident)
            if instance.storage_error and not resident.record.storage_error:
                self._note_storage_error(resident, instance.storage_error)
            if instance.lost:
                lose(instance.lost)

    def _note_storage_error(self, resident: Resident, cause: str) -> None:
        instance = resident.instance

        async def write() -> None:
            if resident.instance in (instance, None):  # or a rollback has left that state behind
                await self.change(resident, noted())

        async def keep() -> None:
            with suppress(AenvError, RuntimeError):  # the last: the catalog has closed
                await self.operate(resident, write)

        def noted() -> Sandbox:
            return replace(resident.record, storage_error=cause)

        # Shown at once, since the guest's command is about to fail.
        record = resident.record = noted()
        journal = self.journals.of(record.id, record.owner)
        journal.note("warn", f"A read failed: {cause}", event="storage error")
        self.operations.spawn(keep())

    def _schedule_expiry(self, resident: Resident) -> None:
        if resident.expiry:
            resident.expiry.cancel()
        if deadline := resident.record.deadline:
            left = (deadline - datetime.now(UTC)).total_seconds()
            resident.expiry = asyncio.get_running_loop().call_later(left, self._expire, resident)

    def _strike_off(self, resident: Resident, cause: str) -> None:
        del self._residents[resident.record.id]
        self._count(resident, operator.sub)
        resident.record = replace(resident.record, state=SandboxState.ENDED, pause=None)
        self._schedule_expiry(resident)
        resident.set_errand(self.errands, None)
        error = SandboxNotFoundError(resident.record.id, cause)
        resident.stop_running(error)
        if resident.instance:
            self._instances.end(resident.instance, error)

    def end(self, resident: Resident, cause: str) -> None:
        """At once, whatever operation is under way. The caller has its row forgotten."""
        self._strike_off(resident, cause)
        self.announce("ended", resident.record, cause)

    def disown(self, resident: Resident) -> None:
        """Its row is no longer this node's. With a machine, it has been reported lost."""
        if resident.has_ended:
            return
        if resident.instance:
            self.end(resident, f"it was lost with its node, {resident.record.node}")
        else:
            self._strike_off(resident, "it has moved")
            self.journals.drop(resident.record.id)

    async def kill(self, resident: Resident) -> None:
        self.require_alive(resident)
        if resident.instance:
            self.end(resident, "it was killed")
            return await self.forget(resident.record)
        # Its row alone would bring it back.
        if not await self.run(queries.remove, resident.record.id, resident.record.node):
            self.disown(resident)
            raise SandboxNotFoundError(resident.record.id)
        if not resident.has_ended:
            self.end(resident, "it was killed")
        with suppress(AenvError):
            await self._catalog.sync()
        return None

    def end_unasked(self, resident: Resident, cause: str) -> None:
        if not resident.has_ended:
            self.end(resident, cause)
            self.operations.spawn(self.forget(resident.record))

    async def forget(self, record: Sandbox, delay: float = 0) -> None:
        """A kill must work on a full disk. The next start removes a row whose machine has gone."""
        if delay:
            await asyncio.sleep(delay)
        try:
            await self.run(queries.remove, record.id, record.node)
        except AenvError as error:
            if not delay:
                logger.warning("Cannot record the end of sandbox %s: %s", record.id, error)
            self.errands.spawn(self.forget(record, _RETRY_SECONDS))

    def announce(self, kind: EventKind, sandbox: Sandbox, cause: str | None = None) -> None:
        event = LifecycleEvent(kind, sandbox, datetime.now(UTC), cause)
        self.journals.note(event)
        self._notify(event)

    async def aclose(self) -> None:
        """Sandboxes stay as they are, for the next server to find."""
        self._expire = lambda _: None
        for resident in self.all():
            if resident.expiry:
                resident.expiry.cancel()
        await self.errands.aclose()
        await self.operations.aclose(_CLOSING_SECONDS)
        await self.errands.aclose()
        for resident in self.all():
            if resident.instance:
                resident.instance.abandon(AenvError("the server is stopping"))
