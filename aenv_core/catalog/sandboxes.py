"""Queries on sandboxes. Each has a row from just before its caller hears of it until it ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import TypeAdapter
from sqlalchemy import ColumnElement, Connection, Row, bindparam, delete, insert, select, update

from aenv_core.catalog import events, listed_columns, quotas, receipts, records, volume_writers
from aenv_core.catalog.database import DELETED_SECRETS
from aenv_core.catalog.schema import sandboxes
from aenv_core.catalog.stored import lock
from aenv_core.model.episode import Verifier
from aenv_core.model.errors import SandboxNotFoundError
from aenv_core.model.record import Account, Record
from aenv_core.model.sandbox import EventKind, Sandbox

DISPLACED = "displaced"
"""The state of a row whose pause nobody asked for."""

_SANDBOX = TypeAdapter(Sandbox)
# Built once, since they are on the path of every create, pause and kill.
_THIS = sandboxes.c.id == bindparam("sandbox_id")
_OURS = _THIS, sandboxes.c.node == bindparam("own_node")
_INSERT = insert(sandboxes)
_UPDATE = update(sandboxes).where(*_OURS, sandboxes.c.epoch == bindparam("own_epoch"))
_DELETE = delete(sandboxes).where(*_OURS)
_SELECT = select(sandboxes).where(_THIS)


class DisownedError(SandboxNotFoundError):
    """The sandbox's row has gone, or has passed to another node."""


@dataclass(frozen=True)
class Grading:
    """What a later server needs to finish a verifier's phase."""

    member: int
    verifier: Verifier
    sealed_ns: int | None = None
    """When the guest sealed the verifier's folders, by its own clock. None if it did not."""
    has_leftovers: bool = False
    """Whether processes of the agent's were running by then."""
    has_hogs: bool = False
    """Whether some of those were using the CPU."""


@dataclass(frozen=True)
class UsageTotals:
    """A sandbox's account, and how far its present machine's counters have been added to it."""

    account: Account = field(default_factory=Account)
    machine_id: str = ""
    cpu_seconds: float = 0
    oom_kills: int = 0
    host_oom_kills: int = 0
    cpu_wait_seconds: float = 0
    traffic_cursor: int = 0
    grading: Grading | None = None
    sidecars: tuple["UsageTotals", ...] = ()
    """In a group, the totals of each sidecar. The other fields are the main member's."""

    def record_of(self, sandbox: Sandbox) -> Record:
        return Record.of(sandbox, self.account, *(each.account for each in self.sidecars))


_TOTALS = TypeAdapter(UsageTotals)


@dataclass(frozen=True)
class SandboxRow:
    sandbox: Sandbox
    """`sandbox.node` is empty while no node owns the sandbox."""
    snapshot_id: str
    """The snapshot that the machine started from. Without a machine, the whole saved state."""
    machine_id: str | None
    network_slot: int | None
    origin_id: str | None = None
    """The snapshot whose files the machine may still read on demand."""
    epoch: int = 1
    totals: UsageTotals = field(default_factory=UsageTotals)
    sidecar_machines: Sequence[tuple[str, int]] = ()

    @property
    def machines(self) -> list[tuple[str, int]]:
        """The id and the network slot of each member's machine."""
        if not (self.machine_id and self.network_slot):
            return []
        return [(self.machine_id, self.network_slot), *self.sidecar_machines]


def _changing(placed: SandboxRow) -> dict[str, object]:
    sandbox, sizes = placed.sandbox, placed.sandbox.sizes
    return {
        "machine_id": placed.machine_id,
        "network_slot": placed.network_slot,
        "snapshot_id": placed.snapshot_id,
        "origin_id": placed.origin_id,
        "content": _SANDBOX.dump_python(sandbox, mode="json"),
        "state": DISPLACED if sandbox.is_displaced else sandbox.state.value,
        "expires_at": sandbox.expires_at.timestamp(),
        "members": len(sizes),
        "cpus": sum(size.cores for size in sizes),
        "memory_mb": sum(size.memory_mb for size in sizes),
        "sidecar_machines": placed.sidecar_machines,
        "books": _TOTALS.dump_python(placed.totals, mode="json"),
    }


def add(db: Connection, placed: SandboxRow, claim: receipts.ReceiptClaim | None = None) -> None:
    """Raises QuotaError, RepeatedRequestError, or ConflictError for a volume."""
    sandbox = placed.sandbox
    if sandbox.writes_volumes:
        claim_volumes = volume_writers.claim_again if sandbox.pause else volume_writers.claim
        claim_volumes(db, sandbox, placed.snapshot_id)
    if not sandbox.pause:
        quotas.require_room(db, sandbox.owner, sandbox.sizes)
        events.add_change(db, "started", sandbox)
    fixed = {
        "id": sandbox.id,
        "owner": sandbox.owner,
        "node": sandbox.node or None,
        "epoch": placed.epoch,
        "access_token": sandbox.access_token,
    }
    row: dict[str, Any] = fixed | _changing(placed)
    row |= listed_columns.columns_of(row["content"])
    db.execute(_INSERT, row)
    listed_columns.add_labels(db, row)
    if claim:
        receipts.add_sandbox(db, sandbox.owner, claim, sandbox.id)


def change(
    db: Connection, placed: SandboxRow, grows: bool = False, event: EventKind | None = None
) -> None:
    """Raises DisownedError. With `grows`, raises QuotaError if the key has no room."""
    sandbox = placed.sandbox
    if sandbox.writes_volumes:
        lock(db)  # before the row's own lock, as in every query that takes both
    if grows:
        quotas.require_room(db, sandbox.owner, sandbox.sizes, sandbox.id)
    fence = {"sandbox_id": sandbox.id, "own_node": sandbox.node, "own_epoch": placed.epoch}
    if not db.execute(_UPDATE, fence | _changing(placed)).rowcount:
        raise DisownedError(sandbox.id)
    if sandbox.writes_volumes and placed.machine_id:
        volume_writers.note_machine(db, sandbox, placed.snapshot_id)
    elif sandbox.writes_volumes:
        volume_writers.take_disks(db, sandbox.id, sandbox.node, placed.snapshot_id, True)
    if event:
        events.add_change(db, event, sandbox)


def remove(db: Connection, record: Record, last_writes: str | None = None) -> bool:
    """Replace the row by its final record. False if the sandbox lives on, off this node.

    `last_writes` is a snapshot of the sandbox's writable volumes as it left them.
    """
    if last_writes and (row := find(db, record.sandbox_id)) and row.sandbox.node == record.node:
        volume_writers.take_disks(db, record.sandbox_id, record.node, last_writes, True)
    if db.execute(_DELETE, {"sandbox_id": record.sandbox_id, "own_node": record.node}).rowcount:
        db.info[DELETED_SECRETS] = True
        records.add(db, record)
        return True
    return not find(db, record.sandbox_id)


def take_out(db: Connection, *which: ColumnElement[bool]) -> list[SandboxRow]:
    """Delete the matching rows and return them. The caller adds their final records."""
    db.info[DELETED_SECRETS] = True
    gone = db.execute(delete(sandboxes).where(*which).returning(sandboxes))
    return [_placed(row) for row in gone]


def sandbox_of(row: Row[Any]) -> Sandbox:
    return replace(_SANDBOX.validate_python(row.content), node=row.node or "")


def _placed(row: Row[Any]) -> SandboxRow:
    sandbox = sandbox_of(row)
    machine = row.machine_id, row.network_slot, row.origin_id
    totals = _TOTALS.validate_python(row.books)
    sidecars = tuple(map(tuple, row.sidecar_machines or ()))
    return SandboxRow(sandbox, row.snapshot_id, *machine, row.epoch, totals, sidecars)


def find(db: Connection, sandbox_id: str) -> SandboxRow | None:
    row = db.execute(_SELECT, {"sandbox_id": sandbox_id}).first()
    return _placed(row) if row else None


def on_node(db: Connection, node: str) -> list[SandboxRow]:
    return [_placed(row) for row in db.execute(select(sandboxes).filter_by(node=node))]
