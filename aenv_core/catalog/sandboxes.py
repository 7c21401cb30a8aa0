"""Queries on sandboxes. Each has a row from just before its caller hears of it until it ends."""

from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from aenv_core.catalog.schema import sandboxes
from aenv_core.model.sandbox import Sandbox

_SANDBOX = TypeAdapter(Sandbox)
# Built once, since they are on the path of every create, pause and kill.
_THIS = sandboxes.c.id == bindparam("sandbox_id")
_INSERT = insert(sandboxes)
_UPDATE = update(sandboxes).where(_THIS)
_DELETE = delete(sandboxes).where(_THIS)


@dataclass(frozen=True)
class PlacedSandbox:
    sandbox: Sandbox
    snapshot_id: str
    """What its machine started from or was last saved as. Without a machine, its whole state."""
    machine_id: str | None
    network_slot: int | None
    origin_id: str | None = None
    """What its machine started from, and may still read on demand."""


def _changing(placed: PlacedSandbox) -> dict[str, object]:
    return {
        "machine_id": placed.machine_id,
        "network_slot": placed.network_slot,
        "snapshot_id": placed.snapshot_id,
        "origin_id": placed.origin_id,
        "content": _SANDBOX.dump_python(placed.sandbox, mode="json"),
        "state": placed.sandbox.state,
        "expires_at": placed.sandbox.expires_at.timestamp(),
    }


def add(db: Connection, placed: PlacedSandbox) -> None:
    sandbox = placed.sandbox
    fixed = {"id": sandbox.id, "owner": sandbox.owner, "node": sandbox.node, "epoch": 1}
    db.execute(_INSERT, fixed | _changing(placed))


def change(db: Connection, placed: PlacedSandbox) -> None:
    db.execute(_UPDATE, {"sandbox_id": placed.sandbox.id, **_changing(placed)})


def remove(db: Connection, sandbox_id: str) -> None:
    db.execute(_DELETE, {"sandbox_id": sandbox_id})


def on_node(db: Connection, node: str) -> list[PlacedSandbox]:
    return [
        PlacedSandbox(
            _SANDBOX.validate_python(row.content),
            row.snapshot_id,
            row.machine_id,
            row.network_slot,
            row.origin_id,
        )
        for row in db.execute(select(sandboxes).filter_by(node=node))
    ]
