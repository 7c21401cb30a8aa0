"""Pages of templates and of snapshots. A page's cost does not grow with the rows outside it."""

from collections.abc import Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, exists, func, select

from aenv_core.catalog.record_columns import label_digest
from aenv_core.catalog.schema import build_labels, builds, tags, templates
from aenv_core.model.sandbox import SandboxPage
from aenv_core.model.template import SnapshotFilter

# A page's token has microseconds, and a row has a float.
_ROUNDING_SECONDS = 1e-6
# For a label that more snapshots have, it is quicker to pass over the others in their order.
_COMMON_LABEL_ROWS = 1000


def _page(query: Select[Any], table: Table, page: SandboxPage) -> Select[Any]:
    at, row_id = table.c.created_at, table.c.id
    if page.after:
        seconds, last_id = page.after[0].timestamp(), page.after[1]
        early, late = seconds - _ROUNDING_SECONDS, seconds + _ROUNDING_SECONDS
        if page.oldest_first:
            query = query.where(at >= early, (at > late) | (row_id > last_id))
        else:
            query = query.where(at <= late, (at < early) | (row_id < last_id))
    order = (at, row_id) if page.oldest_first else (at.desc(), row_id.desc())
    return query.order_by(*order).limit(page.limit).offset(page.offset or None)


def _built(owner: str) -> list[ColumnElement[bool]]:
    # `only_snapshots` is for the index. An earlier release and a rebuilt catalog leave it false.
    is_built = exists().where(builds.c.template_id == templates.c.id, builds.c.sandbox_id.is_(None))
    return [templates.c.owner == owner, ~templates.c.only_snapshots, is_built]


def template_ids(db: Connection, owner: str, page: SandboxPage) -> Sequence[str]:
    return db.scalars(_page(select(templates.c.id).where(*_built(owner)), templates, page)).all()


def count_templates(db: Connection, owner: str) -> int:
    return db.execute(select(func.count()).where(*_built(owner))).scalar_one()


def _with_labels(db: Connection, labels: Mapping[str, str]) -> list[ColumnElement[bool]]:
    digests = [label_digest(*label) for label in labels.items()]
    link = build_labels.c
    only: list[ColumnElement[bool]] = [
        exists().where(link.build_id == builds.c.id, link.digest == digest) for digest in digests
    ]
    for digest in digests:
        having = select(link.build_id).filter_by(digest=digest).limit(_COMMON_LABEL_ROWS)
        if len(ids := db.scalars(having).all()) < _COMMON_LABEL_ROWS:
            return [builds.c.id.in_(ids), *only]
    return only


def snapshot_ids(
    db: Connection, owner: str, wanted: SnapshotFilter, page: SandboxPage
) -> Sequence[str]:
    """The ids of the builds. `wanted.template` must be an id."""
    tag = [tags.c.name == wanted.tag] if wanted.tag else []
    query = select(builds.c.id).where(
        builds.c.sandbox_id.is_not(None),
        exists().where(templates.c.id == builds.c.template_id, templates.c.owner == owner),
        exists().where(tags.c.build_id == builds.c.id, *tag),
        *_with_labels(db, wanted.labels),
    )
    if wanted.template:
        query = query.where(builds.c.template_id == wanted.template)
    if wanted.sandbox_id:
        query = query.where(builds.c.sandbox_id == wanted.sandbox_id)
    return db.scalars(_page(query, builds, page)).all()
