"""This node's sandboxes, and the one place where their states change.

A change goes into the catalog first, under the sandbox's lock: see `apply`. Only an end is the
other way round, since a kill must work at once and without the catalog: see `end`.
"""

import asyncio
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from aenv_core.catalog import sandboxes as queries
from aenv_core.catalog.receipts import ReceiptClaim
from aenv_core.catalog.sandboxes import DisownedError, SandboxRow, UsageTotals
from aenv_core.clock import Clock
from aenv_core.host.tasks import Tasks
from aenv_core.machines.admission import Admission
from aenv_core.machines.group import Machines
from aenv_core.machines.instances import Instances
from aenv_core.machines.node_load import Load
from aenv_core.model.errors import AenvError, SandboxNotFoundError, SandboxRolledBackError
from aenv_core.model.record import Account, Ending, Problem, Record
from aenv_core.model.sandbox import Pause, Sandbox
from aenv_core.sandboxes import usage, volumes
from aenv_core.sandboxes.events import EventPublisher
from aenv_core.sandboxes.live import LiveSandbox, exclusive
from aenv_core.sandboxes.rows import SandboxRows, needs_more_quota, row_of
from aenv_core.sandboxes.states import (
    Ended,
    Frozen,
    Operation,
    Paused,
    Running,
    Saved,
    State,
    Stored,
    check_transition,
    record_in,
)
from aenv_core.volumes.saving import VolumeCopies

_CLOSING_SECONDS = 10
# A catalog that is away must not keep a killed machine running.
_RECORDING_SECONDS = 2

Watcher = Callable[[LiveSandbox, State], None]
"""Gets a sandbox that has just been changed, and the state that it had before."""


def load_of(sandbox: LiveSandbox) -> Load:
    has_machine = isinstance(sandbox.state, Running | Frozen)
    return Load.of_all(sandbox.record.sizes) if has_machine else Load()


@dataclass(eq=False, repr=False)
class SandboxLifecycle:
    rows: SandboxRows
    _instances: Instances
    _admission: Admission
    events: EventPublisher
    clock: Clock

    def __post_init__(self) -> None:
        self._sandboxes: dict[str, LiveSandbox] = {}
        self._watchers: list[Watcher] = []
        self._loads = self._admission.loads
        self.operations = Tasks()
        """Work that gets time to finish when the server stops."""
        self.background = Tasks()
        """Work that is cancelled when the server stops."""

    def watch(self, watcher: Watcher) -> None:
        self._watchers.append(watcher)

    def all(self) -> Collection[LiveSandbox]:
        return self._sandboxes.values()

    def find(self, sandbox_id: str, owner: str | None = None) -> LiveSandbox:
        sandbox = self._sandboxes.get(sandbox_id)
        if not sandbox or owner not in (None, sandbox.record.owner):
            raise SandboxNotFoundError(sandbox_id)
        return sandbox

    async def add(
        self, record: Sandbox, instance: Machines, start_seconds: float, claim: ReceiptClaim | None
    ) -> LiveSandbox:
        """Make a new sandbox of the instance. If the catalog refuses, the instance is ended."""
        totals = usage.with_snapshot(UsageTotals(Account(start_seconds)), instance.snapshot)
        row = row_of(record, state := Running(instance), 1, totals)
        try:
            await self.rows.run(queries.add, row, claim)
        except BaseException:
            self._instances.end(instance)
            history = totals.record_of(record)
            final = self._ended(history, Ending.ABANDONED, "its start failed")
            self.operations.spawn(self.rows.record_end(final))
            raise
        return self.register("start", row, state)

    def register(self, operation: Operation, row: SandboxRow, state: State) -> LiveSandbox:
        """Take charge of a sandbox whose row is in the catalog."""
        log = self.events.logs.of(row.sandbox.id, row.sandbox.owner)
        sandbox = LiveSandbox(
            row, state.snapshot, log, self.clock, self.operations, self.write_later
        )
        self._sandboxes[sandbox.id] = sandbox
        self._enter(sandbox, operation, state, row.sandbox)
        return sandbox

    async def apply(
        self, sandbox: LiveSandbox, operation: Operation, state: State, record: Sandbox
    ) -> None:
        """Take the sandbox to `state`, with that record. If this raises, nothing has changed."""
        assert sandbox.is_locked_by_caller, "the new state may be based on an outdated one"
        sandbox.require_alive()
        event = check_transition(operation, sandbox.state, state)
        record = record_in(state, record)
        row = row_of(record, state, sandbox.epoch, self._totals_after(sandbox, state, record))
        try:
            grows = needs_more_quota(sandbox.record, record)
            await self.rows.run(queries.change, row, grows, event)
        except DisownedError:
            self.disown(sandbox)
        sandbox.require_alive()
        if state.instance in (sandbox.state.instance, None):  # a read may have failed meanwhile
            record = replace(record, storage_error=sandbox.record.storage_error)
        self._enter(sandbox, operation, state, record)

    def _enter(
        self,
        sandbox: LiveSandbox,
        operation: Operation,
        state: State,
        record: Sandbox,
        cause: str | None = None,
    ) -> None:
        """Every transition ends here, and nothing else assigns a sandbox's state or record."""
        earlier, record = sandbox.state, record_in(state, record)
        event = check_transition(operation, earlier, state)
        self._count_load(sandbox, -1)
        sandbox.totals = self._totals_after(sandbox, state, record)
        sandbox.state, sandbox.record = state, record
        self._count_load(sandbox, 1)
        if state.snapshot.id != earlier.snapshot.id:
            sandbox.last_saved_id = None
        sandbox.update_members()
        if isinstance(state, Ended):
            del self._sandboxes[sandbox.id]
            sandbox.close_access(SandboxNotFoundError(sandbox.id, cause))
        self._loads.set_sandboxes(len(self._sandboxes))
        if event:
            self.events.announce(event, record, cause)
        for watcher in self._watchers:
            watcher(sandbox, earlier)
        if state.instance is not earlier.instance:
            self._switch_instance(sandbox, earlier.instance, state.instance)

    def _count_load(self, sandbox: LiveSandbox, sign: int) -> None:
        if isinstance(sandbox.state, Running | Frozen):
            load = Load.of_all(sandbox.record.sizes, sign)
            self._loads.count(load)
            if isinstance(sandbox.state, Running):
                self._loads.count_running(load)

    def _totals_after(self, sandbox: LiveSandbox, state: State, record: Sandbox) -> UsageTotals:
        totals = usage.with_change(sandbox.totals, sandbox.record, record, self.clock.now())
        return usage.with_snapshot(totals, state.snapshot)

    def _switch_instance(
        self, sandbox: LiveSandbox, old: Machines | None, new: Machines | None
    ) -> None:
        """Ends `old` if `new` replaces it. After a save, the caller ends it."""
        if old:
            old.watch(None)
        if old and new:
            replaced = SandboxRolledBackError(sandbox.id)
            sandbox.close_access(replaced)
            self._instances.end(old, replaced)
        if new:
            sandbox.open_access()
            new.watch(partial(self.end, sandbox), partial(self._note_storage_error, sandbox))
            if new.storage_error and not sandbox.record.storage_error:
                self._note_storage_error(sandbox, new.storage_error)
            if new.lost:
                self.end(sandbox, new.ending, new.lost)

    async def update(self, sandbox: LiveSandbox, record: Sandbox) -> None:
        await self.apply(sandbox, "update", sandbox.state, record)

    async def amend(self, sandbox: LiveSandbox, record: Sandbox, pause: Pause | None) -> None:
        """Change settings that the store keeps too, so that a stored sandbox is stored again."""
        state = sandbox.state
        if pause and isinstance(state, Saved | Stored):
            pause = replace(pause, revision=pause.revision + 1)
            state = Saved(pause, state.snapshot, failure=state.failure)
        elif pause and isinstance(state, Frozen):
            state = replace(state, pause=pause)
        await self.apply(sandbox, "amend", state, record)

    async def try_to_write(self, sandbox: LiveSandbox) -> None:
        """Write the row again as it is now. `OwnershipSync.reconcile` makes up for a failure."""
        with suppress(AenvError, RuntimeError):  # a closed catalog raises RuntimeError
            await sandbox.run_exclusively(lambda: self.update(sandbox, sandbox.record))

    def write_later(self, sandbox: LiveSandbox) -> None:
        self.background.spawn(self.try_to_write(sandbox))

    @exclusive
    async def note_problem(self, sandbox: LiveSandbox, error: AenvError) -> None:
        """Say why a save or a resume failed, even if the same fault keeps the catalog from it."""
        if isinstance(state := sandbox.state, Paused):
            state = replace(state, pause=replace(state.pause, problem=str(error)), failure=error)
            self._enter(sandbox, "update", state, sandbox.record)
            await self.try_to_write(sandbox)

    def _note_storage_error(self, sandbox: LiveSandbox, cause: str) -> None:
        """Shown before the catalog has it, since the guest's command is about to fail."""
        self._enter(sandbox, "update", sandbox.state, replace(sandbox.record, storage_error=cause))
        sandbox.members[0].note_problem(Problem.STORAGE_ERROR, "")
        sandbox.log.note("warn", f"A read failed: {cause}", event="storage error")
        self.operations.spawn(self.try_to_write(sandbox))

    def end(self, sandbox: LiveSandbox, ending: Ending, cause: str) -> None:
        """End the sandbox at once, whatever operation is under way. Its final record follows."""
        if sandbox.has_ended:
            return
        record = self._ended(sandbox.history(), ending, cause)
        last_reading = self.operations.spawn(sandbox.refresh_totals())
        copies: VolumeCopies | None = None

        async def copy_volumes() -> None:
            nonlocal copies
            await asyncio.wait([last_reading])
            copies = await volumes.copy_at_end(sandbox, self._instances.snapshots)

        writes = sandbox.record.writes_volumes
        last_use = self.operations.spawn(copy_volumes()) if writes else last_reading

        async def finish_record() -> Record:
            await asyncio.wait([last_use])
            last = sandbox.totals.record_of(sandbox.record)
            # The totals lack a pause that lasted until the end.
            account = replace(last.account, paused_seconds=record.account.paused_seconds)
            final = replace(record, account=account, members=last.members)
            self.events.report_final(final)
            remove = partial(volumes.remove_writer, self.rows, copies) if copies else None
            await self.rows.record_end(final, remove)
            return final

        async def until_recorded() -> None:
            """The machine stops after this, or a crash could leave a row that looks lost."""
            await asyncio.wait([last_use])
            await asyncio.wait([recording], timeout=_RECORDING_SECONDS)

        recording = self.rows.final_records[sandbox.id] = self.operations.spawn(finish_record())
        self._remove(sandbox, "end", cause, self.operations.spawn(until_recorded()))

    async def kill(self, sandbox: LiveSandbox) -> None:
        sandbox.require_alive()
        killed = Ending.KILLED, "it was killed"
        if sandbox.state.instance:
            self.end(sandbox, *killed)
            await self.rows.final_records[sandbox.id]
            return
        # A saved sandbox whose row stayed would be back after a restart, so the row goes first.
        if not await self.rows.run(queries.remove, self._ended(sandbox.history(), *killed)):
            self.disown(sandbox)
            raise SandboxNotFoundError(sandbox.id)
        if not sandbox.has_ended:
            self._end_as_recorded(sandbox, *killed)
        with suppress(AenvError):
            await self.rows.sync()

    def disown(self, sandbox: LiveSandbox) -> None:
        """Drop a sandbox whose row is no longer this node's: it has moved, or was declared lost."""
        if sandbox.has_ended:
            return
        if sandbox.state.instance:
            cause = f"it was lost with its node, {sandbox.record.node}"
            self._end_as_recorded(sandbox, Ending.NODE_LOST, cause)
        else:
            self._remove(sandbox, "leave", "it has moved")
            self.events.logs.drop(sandbox.id)

    def _end_as_recorded(self, sandbox: LiveSandbox, ending: Ending, cause: str) -> None:
        """For an end that the catalog already has."""
        self._remove(sandbox, "end", cause)
        self.events.report_final(self._ended(sandbox.history(), ending, cause))

    def _remove(
        self,
        sandbox: LiveSandbox,
        operation: Operation,
        cause: str,
        stop_after: asyncio.Task[None] | None = None,
    ) -> None:
        self._enter(sandbox, operation, Ended(sandbox.state), sandbox.record, cause)
        if instance := sandbox.state.instance:
            self._instances.end(instance, SandboxNotFoundError(sandbox.id, cause), stop_after)

    def _ended(self, record: Record, ending: Ending, cause: str) -> Record:
        return replace(record, ended_at=self.clock.now(), ending=ending, cause=cause)

    async def aclose(self) -> None:
        """Sandboxes stay as they are, for the next server to find."""
        await self.background.aclose()
        await self.operations.aclose(_CLOSING_SECONDS)
        await self.background.aclose()
        await self.rows.aclose()
        for sandbox in self.all():
            if instance := sandbox.state.instance:
                instance.abandon(AenvError("the server is stopping"))
