"""Queries on sandboxes' access tokens. Each leaves out the sandboxes in `ended`."""

from collections.abc import Collection

from sqlalchemy import Connection, bindparam, select, tuple_

from aenv_core.catalog.schema import sandboxes
from aenv_core.model.group import member_token, member_tokens, split_member_id

Position = tuple[int, str]

_ORDER = sandboxes.c["started_us", "id"]
_TOKENS = select(*_ORDER, *sandboxes.c["access_token", "members"])
_ONE = _TOKENS.where(sandboxes.c.id == bindparam("sandbox_id"))
_NEWEST = _TOKENS.where(_ORDER.started_us.is_not(None)).order_by(*(each.desc() for each in _ORDER))


def of_member(db: Connection, member_id: str, ended: Collection[str]) -> str | None:
    sandbox_id, index = split_member_id(member_id)
    row = db.execute(_ONE, {"sandbox_id": sandbox_id}).first()
    if not row or index >= row.members or sandbox_id in ended:
        return None
    return member_token(row.access_token, index)


def newest(
    db: Connection, after: Position | None, limit: int, ended: Collection[str]
) -> tuple[dict[str, str], Position | None]:
    """Tokens by member id, and the next call's `after` if more may follow."""
    query = _NEWEST.where(tuple_(*_ORDER) < after) if after else _NEWEST
    rows = db.execute(query.limit(limit)).all()
    found: dict[str, str] = {}
    for _, sandbox_id, token, members in rows:
        if sandbox_id not in ended:
            found |= member_tokens(sandbox_id, token, members)
    return found, (rows[-1].started_us, rows[-1].id) if len(rows) == limit else None
