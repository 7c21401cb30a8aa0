"""Snapshots and forks of a sandbox, which itself stays as it is."""

import asyncio
import os
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from weakref import WeakValueDictionary

from aenv_core.catalog import receipts
from aenv_core.clock import Clock
from aenv_core.ids import new_id
from aenv_core.machines.instances import StartTerms
from aenv_core.machines.saver import Saver
from aenv_core.machines.supply import QueueTicket, Supply
from aenv_core.model.episode import Phase
from aenv_core.model.errors import AenvError, CorruptDataError, SandboxNotFoundError
from aenv_core.model.record import Ending
from aenv_core.model.sandbox import RequestKey, Sandbox, SandboxState
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.worker import Worker
from aenv_core.sandboxes.expiry import Expiry
from aenv_core.sandboxes.lifecycle import SandboxLifecycle
from aenv_core.sandboxes.live import LiveSandbox, exclusive
from aenv_core.sandboxes.rows import SandboxRows
from aenv_core.sandboxes.volumes import refuse_writer
from aenv_core.snapshots.service import SnapshotService

# A child's timeout starts once the last child is up. If the server dies first, this is added to it.
_WAIT_FOR_SIBLINGS = timedelta(hours=1)
_ABANDONED = "the fork that made it was abandoned"


@dataclass(eq=False, repr=False)
class Forking:
    _lifecycle: SandboxLifecycle
    _rows: SandboxRows
    _snapshots: SnapshotService
    _saver: Saver
    _supply: Supply
    _expiry: Expiry
    _clock: Clock
    _worker: Worker

    def __post_init__(self) -> None:
        self._keys_in_use = WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    @exclusive
    async def take_snapshot(
        self, sandbox: LiveSandbox, held: ExitStack, *, memory: bool, durable: bool
    ) -> tuple[Sandbox, Snapshot]:
        """The sandbox's record and state at one moment. The snapshot lasts until `held` closes."""
        refuse_writer(sandbox.record, "forked or snapshotted")
        await sandbox.refresh_totals()  # so that copies know of processes that the host has killed
        record, saved = sandbox.record, sandbox.state.snapshot
        if sandbox.state.instance:
            memory = memory and (not record.pause or record.pause.keeps_memory)
            with ExitStack() as saving:
                for access in filter(None, (member.access for member in sandbox.members)):
                    saving.enter_context(access.saving())
                return record, await sandbox.save(self._saver, held, memory=memory, durable=durable)
        for file in (saved if memory else saved.without_memory()).files.values():
            if not await self._snapshots.is_available(file):
                raise CorruptDataError(f"its saved file {file.id} is missing or damaged")
        held.enter_context(self._snapshots.hold(saved))
        # The network rules may have changed since the save.
        snapshot = replace(saved, egress=record.egress, ingress=record.ingress)
        if saved.memory and not memory:
            snapshot = snapshot.without_memory()
        if snapshot != saved:
            snapshot = await self._snapshots.add(
                record.owner, snapshot, {}, held, parents=[saved.id]
            )
        return record, snapshot

    async def fork(
        self,
        parent: LiveSandbox,
        count: int,
        lifetime: timedelta,
        relabel: Callable[[Sandbox], Sandbox],
        claim: receipts.ReceiptClaim | None = None,
    ) -> list[Sandbox | AenvError]:
        """A result for each child. If the caller leaves, all children are ended."""
        children: list[LiveSandbox] = []
        is_abandoned = False
        # Few, so that each child is admitted on what the earlier ones use, and creates get a turn.
        turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))

        async def start_child(
            ticket: QueueTicket, record: Sandbox, snapshot: Snapshot
        ) -> LiveSandbox | AenvError:
            async with turns:
                try:
                    if is_abandoned:
                        raise AenvError("the fork was abandoned")
                    model = relabel(record)
                    children.append(await self._child(ticket, model, snapshot, lifetime, claim))
                except AenvError as error:
                    return error
                return children[-1]

        async def start_timeout(child: LiveSandbox | AenvError) -> Sandbox | AenvError:
            if isinstance(child, AenvError):
                return child
            try:
                return await self._expiry.set_timeout(child, lifetime)
            except AenvError as error:
                self._lifecycle.end(child, Ending.ABANDONED, str(error))
                return error

        async def start_all() -> list[Sandbox | AenvError]:
            with ExitStack() as held:
                # Not durable: children have their own memory and disk, so none rests on the files.
                taken = await self.take_snapshot(parent, held, memory=True, durable=False)
                ticket = self._supply.queue_ticket(parent.record.owner)  # one wait for them all
                async with asyncio.TaskGroup() as group:
                    starts = [group.create_task(start_child(ticket, *taken)) for _ in range(count)]
            return await asyncio.gather(*(start_timeout(each.result()) for each in starts))

        forking = self._lifecycle.operations.keep(start_all())
        try:
            return await asyncio.shield(forking)
        except BaseException:
            is_abandoned = True
            forking.add_done_callback(lambda _: self._abandon([each.id for each in children]))
            raise

    async def _child(
        self,
        ticket: QueueTicket,
        parent: Sandbox,
        snapshot: Snapshot,
        lifetime: timedelta,
        claim: receipts.ReceiptClaim | None,
    ) -> LiveSandbox:
        began = self._clock.monotonic()
        await self._rows.require_quota(parent.owner, parent.sizes)
        if parent.phase == Phase.VERIFIER:  # a child has no turn to grade, and nothing sealed
            parent = replace(parent, phase=Phase.DONE)
        terms = StartTerms(parent.egress_in_force, sharing_key=parent.owner)
        async with self._supply.instance(ticket, snapshot, parent.resources, terms) as instance:
            now = self._clock.now()
            child = replace(
                parent,
                id=self._worker.own_id(new_id),
                access_token=secrets.token_hex(32),
                traffic_token=secrets.token_hex(32),
                state=SandboxState.RUNNING,
                pause=None,
                started_at=now,
                expires_at=now + lifetime + _WAIT_FOR_SIBLINGS,
                timeout_seconds=lifetime.total_seconds(),
                started_by=instance.started_by,
                parent_id=parent.id,
            )
            seconds = self._clock.monotonic() - began
            return await self._lifecycle.add(child, instance, seconds, claim)

    async def fork_once(
        self,
        parent: LiveSandbox,
        count: int,
        lifetime: timedelta,
        relabel: Callable[[Sandbox], Sandbox],
        key: RequestKey,
    ) -> list[Sandbox | AenvError]:
        """Fork, and keep a receipt under the key. Every repeat comes to the parent's node."""
        owner = parent.record.owner
        async with self._keys_in_use.setdefault((owner, key.name), asyncio.Lock()):
            # Siblings must share one state, so children that a crash left are not reused.
            self._abandon(await self._rows.run(receipts.unclaimed_children, owner, key))
            children = await self.fork(
                parent, count, lifetime, relabel, receipts.ReceiptClaim(key, is_child=True)
            )
            results = [each.id if isinstance(each, Sandbox) else each for each in children]
            try:
                await self._rows.run(receipts.add_fork, owner, key, results)
            except AenvError:
                self._abandon([each for each in results if isinstance(each, str)])
                raise
            return children

    def _abandon(self, child_ids: list[str]) -> None:
        for child_id in child_ids:
            with suppress(SandboxNotFoundError):
                self._lifecycle.end(self._lifecycle.find(child_id), Ending.ABANDONED, _ABANDONED)
