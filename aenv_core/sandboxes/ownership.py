"""Keeps this node's sandboxes equal to those that the catalog says are its own."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from aenv_core.catalog import ownership
from aenv_core.catalog import sandboxes as queries
from aenv_core.catalog.sandboxes import SandboxRow
from aenv_core.clock import Clock
from aenv_core.host.retries import backoff
from aenv_core.machines.group import Machines
from aenv_core.machines.instances import Instances
from aenv_core.machines.recovery import recover_instances
from aenv_core.model.errors import (
    AenvError,
    InvalidRequestError,
    SandboxNotFoundError,
)
from aenv_core.model.group import member_id, split_member_id
from aenv_core.model.sandbox import SandboxState
from aenv_core.restarts.calls import note_sandbox
from aenv_core.restarts.handover import Interruption, Restart
from aenv_core.sandboxes import usage
from aenv_core.sandboxes.events import EventPublisher
from aenv_core.sandboxes.lifecycle import SandboxLifecycle
from aenv_core.sandboxes.live import LiveSandbox
from aenv_core.sandboxes.pausing import Pausing
from aenv_core.sandboxes.rows import SandboxRows
from aenv_core.sandboxes.states import recovered_state
from aenv_core.snapshots.service import SnapshotService

_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 1, 60


def _note_cuts(sandbox: LiveSandbox, cuts: Mapping[str, Interruption], *, is_known: bool) -> None:
    for index, member in enumerate(sandbox.members):
        cut = cuts.get(member_id(sandbox.id, index), Interruption())
        if member.access:
            member.access.processes.keep_for_readers(cut.commands)
        lost_a_call = cut.lost_a_call or bool(member.access and not index and not is_known)
        member.totals = usage.with_restart(member.totals, lost_a_call=lost_a_call, cut=cut.commands)


def _note_restart(sandbox: LiveSandbox, restart: Restart, clock: Clock) -> bool:
    """Add to the sandbox's totals what the restart has cut. Returns whether they changed."""
    earlier = sandbox.totals
    _note_cuts(sandbox, restart.interruptions, is_known=restart.is_known)
    main, away = sandbox.members[0], clock.monotonic() - restart.away_since
    main.totals = usage.with_hold_up(main.totals, away, clock.now())
    return sandbox.totals != earlier


@dataclass(eq=False, repr=False)
class OwnershipSync:
    _node: str
    _lifecycle: SandboxLifecycle
    _rows: SandboxRows
    _events: EventPublisher
    _instances: Instances
    _snapshots: SnapshotService
    _pausing: Pausing
    _adopting: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while the catalog may give this node a sandbox that the lifecycle still lacks."""
    departures: dict[LiveSandbox, asyncio.Task[None]] = field(default_factory=dict)
    """The sandboxes that are being handed to another node."""
    is_stopping: bool = False
    """The server is saving all sandboxes as it stops, so displaced ones stay paused."""

    async def find(self, sandbox_id: str, owner: str | None = None) -> LiveSandbox:
        """For a caller's request. A displaced sandbox is resumed first, if it can be."""
        await self.refuse_sidecar(sandbox_id, owner)
        return (await self.find_member(sandbox_id, owner))[0]

    async def refuse_sidecar(self, sandbox_id: str, owner: str | None) -> None:
        group_id, index = split_member_id(sandbox_id)
        if index and index < len((await self.find_as_is(group_id, owner)).members):
            # No ConflictError, which E2B's SDK takes to mean that a sandbox is paused already.
            raise InvalidRequestError(f"{sandbox_id} is a member of a group: do this to {group_id}")

    async def find_member(
        self, sandbox_id: str, owner: str | None = None
    ) -> tuple[LiveSandbox, int]:
        """`find` for an id that may be a sidecar's. Also returns the member's number."""
        group_id, index = split_member_id(sandbox_id)
        sandbox = await self.find_as_is(group_id, owner)
        if index >= len(sandbox.members):
            raise SandboxNotFoundError(sandbox_id)
        note_sandbox(sandbox_id)
        if sandbox.record.is_displaced and not self.is_stopping:
            with suppress(AenvError):  # the sandbox's record then says why
                await self._pausing.resume_if_displaced(sandbox)
        return sandbox, index

    async def find_as_is(self, sandbox_id: str, owner: str | None = None) -> LiveSandbox:
        """Resumes nothing, but waits for a move to or from this node that is under way."""
        while True:
            try:
                sandbox = self._lifecycle.find(sandbox_id, owner)
            except SandboxNotFoundError:
                async with self._adopting:
                    self._rows.lease.require()
                sandbox = self._lifecycle.find(sandbox_id, owner)
            if not (departure := self.departures.get(sandbox)):
                return sandbox
            await asyncio.wait([departure])

    async def recover(self, restart: Restart) -> None:
        """At the server's start: take charge of this node's rows, and of their machines."""
        rows, others = await self._read_rows()
        instances = await recover_instances(self._instances, rows, others)
        disturbed = []
        for row in rows:
            instance = instances.get(row.sandbox.id)
            if instance or not row.machine_id:
                sandbox = await self._register(row, instance)
                if _note_restart(sandbox, restart, self._lifecycle.clock):
                    disturbed.append(sandbox)
                self.keep_resuming_if_displaced(sandbox)
                continue
            cause = "it was lost while its node's server was not running"
            ended = replace(row.sandbox, state=SandboxState.ENDED, pause=None)
            for record in await self._rows.run(ownership.lose, ended.id, self._node, cause):
                self._events.announce("ended", ended, cause)
                self._events.report_final(record)
        # Now, since what the restart has cut is known only until the server takes requests.
        await asyncio.gather(*map(self._lifecycle.try_to_write, disturbed))

    async def _read_rows(self) -> tuple[list[SandboxRow], list[SandboxRow]]:
        """The node's rows: this worker's, and the others'."""
        rows, owns = (
            await self._rows.run(queries.on_node, self._node),
            self._instances.peers.worker.owns,
        )
        own = [row for row in rows if owns(row.sandbox.id)]
        return own, [row for row in rows if not owns(row.sandbox.id)]

    async def note_interruptions(self, cuts: Mapping[str, Interruption]) -> None:
        """Record what the loss of a worker has cut, of requests that two workers had a part in."""
        for sandbox_id in {split_member_id(each)[0] for each in cuts}:
            with suppress(SandboxNotFoundError):
                _note_cuts(sandbox := self._lifecycle.find(sandbox_id), cuts, is_known=True)
                await self._lifecycle.try_to_write(sandbox)

    def note_lost_call(self, sandbox_ids: Iterable[str]) -> None:
        """Record that a call to these sandboxes lost its gateway, or gave up on this server."""
        for sandbox_id in sandbox_ids:
            with suppress(SandboxNotFoundError):
                sandbox = self._lifecycle.find(split_member_id(sandbox_id)[0])
                sandbox.totals = usage.with_restart(sandbox.totals, lost_a_call=True)
                self._lifecycle.write_later(sandbox)

    async def _register(self, row: SandboxRow, instance: Machines | None = None) -> LiveSandbox:
        snapshot = await self._snapshots.snapshot(row.snapshot_id)
        state = recovered_state(row.sandbox, snapshot, instance)
        return self._lifecycle.register("recover", row, state)

    async def adopt(self, sandbox_id: str) -> LiveSandbox | None:
        """Claim a stored sandbox that has no node. None if it is another node's, or has ended."""
        async with self._adopting:
            if not (row := await self._rows.run(ownership.adopt, sandbox_id, self._node)):
                return None
            with suppress(SandboxNotFoundError):
                known = self._lifecycle.find(sandbox_id)
                if known.epoch == row.epoch:
                    return known
                self._lifecycle.disown(known)
            if row.machine_id:  # the sandbox ran here, and its end is yet to be recorded
                return None
            try:
                return await self._register(row)
            except AenvError:
                self._rows.lease.note_uncertain_write()
                raise

    async def reconcile(self) -> None:
        """Compare with the catalog, after this node was declared lost or a write was uncertain."""
        async with self._adopting:
            known = list(self._lifecycle.all())
            found, _ = await self._read_rows()
            rows = {row.sandbox.id: row for row in found}
            for sandbox in known:
                row = rows.pop(sandbox.id, None)
                if not row or row.epoch != sandbox.epoch:
                    self._lifecycle.disown(sandbox)
                elif row.sandbox != sandbox.record:
                    self._lifecycle.write_later(sandbox)
            for row in rows.values():
                if not row.machine_id:  # a row with a machine is just being added or removed
                    self.keep_resuming_if_displaced(await self._register(row))

    def disown_all(self) -> None:
        for sandbox in list(self._lifecycle.all()):
            self._lifecycle.disown(sandbox)

    def keep_resuming_if_displaced(self, sandbox: LiveSandbox) -> None:
        async def attempt() -> None:
            is_leaving = self.is_stopping or sandbox in self.departures
            if sandbox.record.is_displaced and not is_leaving:
                await self._pausing.resume_if_displaced(sandbox)

        if sandbox.record.is_displaced:
            waits = backoff(_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS)
            warning = f"Cannot resume sandbox {sandbox.id}"
            self._lifecycle.background.spawn(sandbox.keep_trying(attempt, waits, warning))
