"""Queries on sandboxes. Each has a row from just before its caller hears of it until it ends."""

from dataclasses import dataclass, replace
from datetime import datetime

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, delete, insert, select, update

from aenv_core.catalog.schema import moment, sandboxes
from aenv_core.model.sandbox import Sandbox

_SANDBOX = TypeAdapter(Sandbox)
# Built once, since they are on the path of every create and kill.
_INSERT = insert(sandboxes)
_DELETE = delete(sandboxes).where(sandboxes.c.id == bindparam("sandbox_id"))


@dataclass(frozen=True)
class PlacedSandbox:
    sandbox: Sandbox
    machine_id: str
    network_slot: int
    snapshot_id: str


def add(db: Connection, placed: PlacedSandbox) -> None:
    sandbox = placed.sandbox
    row = {
        "id": sandbox.id,
        "owner": sandbox.owner,
        "node": sandbox.node,
        "epoch": 1,
        "machine_id": placed.machine_id,
        "network_slot": placed.network_slot,
        "snapshot_id": placed.snapshot_id,
        "content": _SANDBOX.dump_python(sandbox, mode="json"),
        "expires_at": sandbox.expires_at.timestamp(),
    }
    db.execute(_INSERT, row)


def set_expiry(db: Connection, sandbox_id: str, at: datetime) -> None:
    db.execute(update(sandboxes).filter_by(id=sandbox_id).values(expires_at=at.timestamp()))


def remove(db: Connection, sandbox_id: str) -> None:
    db.execute(_DELETE, {"sandbox_id": sandbox_id})


def on_node(db: Connection, node: str) -> list[PlacedSandbox]:
    return [
        PlacedSandbox(
            replace(_SANDBOX.validate_python(row.content), expires_at=moment(row.expires_at)),
            row.machine_id,
            row.network_slot,
            row.snapshot_id,
        )
        for row in db.execute(select(sandboxes).filter_by(node=node))
    ]
