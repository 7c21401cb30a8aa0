"""Queries that list and count an owner's sandboxes. A page reads only its own part of an index."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Table,
    bindparam,
    exists,
    func,
    select,
    tuple_,
    union_all,
)

from aenv_core.catalog.listed_columns import to_microseconds
from aenv_core.catalog.record_columns import label_digest
from aenv_core.catalog.sandboxes import DISPLACED, sandbox_of
from aenv_core.catalog.schema import sandbox_counts, sandbox_labels, sandboxes
from aenv_core.model.sandbox import Sandbox, SandboxFilter, SandboxPage, SandboxState

_ROW_STATES = {
    SandboxState.RUNNING: [SandboxState.RUNNING.value],
    SandboxState.PAUSED: [SandboxState.PAUSED.value, DISPLACED],
}
_COMMON_LABEL_ROWS = 1000
_OTHER_LABELS = sandbox_labels.alias("other_labels")


@dataclass(frozen=True)
class _Matches:
    """The rows that stand for a filter's sandboxes, in either of the two tables that list them."""

    table: Table
    sandbox_id: ColumnElement[str]
    conditions: list[ColumnElement[bool]]


def _matches(db: Connection, owner: str, wanted: SandboxFilter) -> _Matches:
    """Leaves the state out."""
    on_sandbox = list(_on_sandbox(wanted))
    if digests := [label_digest(*label) for label in wanted.labels.items()]:
        table, sandbox_id = sandbox_labels, sandbox_labels.c.sandbox_id
        conditions = [table.c.digest == _rarest(db, owner, digests)]
        if len(digests) > 1:
            own = _OTHER_LABELS.c.sandbox_id == sandbox_id, _OTHER_LABELS.c.digest.in_(digests)
            conditions.append(select(func.count()).where(*own).scalar_subquery() == len(digests))
        if on_sandbox:
            conditions.append(exists().where(sandboxes.c.id == sandbox_id, *on_sandbox))
    else:
        table, sandbox_id, conditions = sandboxes, sandboxes.c.id, on_sandbox
    if wanted.started_after:
        conditions.append(table.c.started_us >= to_microseconds(wanted.started_after))
    return _Matches(table, sandbox_id, [table.c.owner == owner, *conditions])


def _on_sandbox(wanted: SandboxFilter) -> Iterator[ColumnElement[bool]]:
    if wanted.task is not None:
        yield sandboxes.c.task == wanted.task
    if wanted.template is not None:
        named = sandboxes.c.template_id == wanted.template
        named |= sandboxes.c.template_name == wanted.template
        yield named | (sandboxes.c.build_id == wanted.build_id) if wanted.build_id else named


def _rarest(db: Connection, owner: str, digests: list[str]) -> str:
    """A run's label may be on every sandbox, and a trial's on one."""

    def rows(digest: str) -> int:
        own = select(sandbox_labels.c.digest).filter_by(digest=digest, owner=owner)
        some = own.limit(_COMMON_LABEL_ROWS).subquery()
        return db.execute(select(func.count()).select_from(some)).scalar_one()

    return min(digests, key=rows) if len(digests) > 1 else digests[0]


def _row_states(wanted: SandboxFilter) -> list[str]:
    return [
        name for state, names in _ROW_STATES.items() if state in wanted.states for name in names
    ]


def _is_among(sandbox_id: ColumnElement[str], ids: Collection[str]) -> ColumnElement[bool]:
    # Thousands can end at once, and a statement takes only so many parameters.
    return sandbox_id.in_(bindparam(None, list(ids), expanding=True, literal_execute=True))


def search(
    db: Connection, owner: str, wanted: SandboxFilter, page: SandboxPage, ended: Collection[str]
) -> list[Sandbox]:
    """`page` must have a limit. The sandboxes in `ended` are left out."""
    assert page.limit is not None
    if not (states := _row_states(wanted)):
        return []
    matches = _matches(db, owner, wanted)
    started_us, sandbox_id = matches.table.c.started_us, matches.sandbox_id

    def order(*columns: ColumnElement[Any]) -> list[ColumnElement[Any]]:
        return [each if page.oldest_first else each.desc() for each in columns]

    found = select(started_us, sandbox_id.label("id")).where(*matches.conditions)
    if page.after:
        position, last = (
            tuple_(started_us, sandbox_id),
            (to_microseconds(page.after[0]), page.after[1]),
        )
        found = found.where(position > last if page.oldest_first else position < last)
    else:
        found = found.where(started_us.is_not(None))
    if ended:
        found = found.where(~_is_among(sandbox_id, ended))
    found = found.order_by(*order(started_us, sandbox_id)).limit(page.offset + page.limit)
    # An index is in order within one state. One statement, since a state may change meanwhile.
    by_state = (select(found.where(matches.table.c.state == each).subquery()) for each in states)
    merged = union_all(*by_state).subquery()
    chosen = (
        select(merged).order_by(*order(*merged.c)).offset(page.offset).limit(page.limit).subquery()
    )
    rows = select(*sandboxes.c["content", "node"]).join(chosen, chosen.c.id == sandboxes.c.id)
    return list(map(sandbox_of, db.execute(rows.order_by(*order(*chosen.c)))))


def count(db: Connection, owner: str, wanted: SandboxFilter, ended: Collection[str]) -> int:
    states, matches = _row_states(wanted), _matches(db, owner, wanted)
    rows = select(func.count()).where(*matches.conditions, matches.table.c.state.in_(states))
    if wanted == SandboxFilter(wanted.states):
        own = sandbox_counts.c.owner == owner, sandbox_counts.c.state.in_(states)
        total = select(func.coalesce(func.sum(sandbox_counts.c.sandboxes), 0)).where(*own)
    else:
        total = rows
    if ended:
        gone = rows.where(_is_among(matches.sandbox_id, ended))
        total = select(total.scalar_subquery() - gone.scalar_subquery())
    return int(db.execute(total).scalar_one())
