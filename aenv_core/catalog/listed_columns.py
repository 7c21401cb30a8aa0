"""The columns and labels by which a sandbox is listed. They never change while it lives."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import Connection, insert, select, update

from aenv_core.catalog.record_columns import label_digest
from aenv_core.catalog.schema import sandbox_labels, sandboxes

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# Starts wait behind each transaction.
_ROWS_AT_ONCE = 100
_IS_UNFILLED = sandboxes.c.started_us.is_(None)
_UNFILLED = select(*sandboxes.c["id", "content"]).where(_IS_UNFILLED).limit(_ROWS_AT_ONCE)
_INSERT_LABELS = insert(sandbox_labels)


def to_microseconds(moment: datetime) -> int:
    """A page's token must compare exactly, which seconds in a float would not."""
    return (moment - _EPOCH) // timedelta(microseconds=1)


def columns_of(content: Mapping[str, Any]) -> dict[str, object]:
    names = "template_id", "template_name", "build_id", "task"
    started_us = to_microseconds(datetime.fromisoformat(content["started_at"]))
    return {name: content.get(name, "") for name in names} | {"started_us": started_us}


def add_labels(db: Connection, row: Mapping[Any, Any]) -> None:
    """`row` has the values of the sandbox's own row."""
    copied = {name: row[name] for name in ("owner", "state", "started_us")}
    copied["sandbox_id"] = row["id"]
    if digests := [label_digest(*label) for label in row["content"]["labels"].items()]:
        db.execute(_INSERT_LABELS, [copied | {"digest": digest} for digest in digests])


def fill_some(db: Connection) -> bool:
    """Fill in rows that an earlier release wrote. Returns whether more may be left."""
    unfilled = db.execute(_UNFILLED).all()
    for sandbox_id, content in unfilled:
        # Another server may fill the row first, or change its state.
        this = update(sandboxes).where(sandboxes.c.id == sandbox_id, _IS_UNFILLED)
        if row := db.execute(this.values(columns_of(content)).returning(sandboxes)).first():
            add_labels(db, row._mapping)
    return len(unfilled) == _ROWS_AT_ONCE
