"""What each key uses, against its limits."""

from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, func, select, union_all

from aenv_core.catalog.schema import api_keys, sandbox_counts, sandboxes, templates
from aenv_core.model.errors import PermissionDeniedError, QuotaError, UnauthenticatedError
from aenv_core.model.keys import ADMIN, Limits, Use
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import SandboxState
from aenv_core.model.template import BASE_TEMPLATE

_KEY = select(api_keys.c.limits, api_keys.c.revoked_at).where(api_keys.c.name == bindparam("owner"))
_LOCK_KEY = _KEY.with_for_update()
_USE = "members", "cpus", "memory_mb"
# A displaced sandbox keeps its share, so that it can always come back.
_SHARES = union_all(
    select(*sandbox_counts.c[_USE]).where(
        sandbox_counts.c.owner == bindparam("owner"),
        sandbox_counts.c.state != SandboxState.PAUSED.value,
    ),
    select(*(-column for column in sandboxes.c[_USE])).where(
        sandboxes.c.id == bindparam("other_than"), sandboxes.c.state != SandboxState.PAUSED.value
    ),
).subquery()
_RUNNING = select(*map(func.sum, _SHARES.c))


def _limits(db: Connection, owner: str) -> Limits:
    if owner == ADMIN or not (key := db.execute(_KEY, {"owner": owner}).first()):
        return Limits()
    # Or a create in flight, or traffic that wakes a sandbox, would outlast the revocation.
    if key.revoked_at:
        raise UnauthenticatedError("the API key has been revoked")
    return Limits(**key.limits)


def _running(db: Connection, owner: str, other_than: str = "") -> tuple[int, int, int]:
    count, cpus, memory_mb = db.execute(_RUNNING, {"owner": owner, "other_than": other_than}).one()
    return int(count or 0), int(cpus or 0), int(memory_mb or 0)


def _templates(db: Connection, owner: str) -> int:
    own = templates.c.owner == owner, templates.c.name != BASE_TEMPLATE
    return db.execute(select(func.count()).where(*own)).scalar_one()


def use_of(db: Connection, owner: str) -> Use:
    return Use(*_running(db, owner), _templates(db, owner))


def require_room(
    db: Connection, owner: str, sizes: Sequence[Resources], replacing: str = ""
) -> None:
    """Check the limits for one more sandbox of these members, and lock the key until the commit."""
    limits = _limits(db, owner)
    if (limits.sandboxes, limits.cpus, limits.memory_mb) == (None, None, None):
        return
    db.execute(_LOCK_KEY, {"owner": owner})
    count, cpus, memory_mb = _running(db, owner, replacing)
    shares = (
        (limits.sandboxes, count, len(sizes), "running sandboxes"),
        (limits.cpus, cpus, sum(size.cores for size in sizes), "CPUs"),
        (limits.memory_mb, memory_mb, sum(size.memory_mb for size in sizes), "MB of memory"),
    )
    for limit, _, wanted, unit in shares:
        if limit is not None and wanted > limit:  # No QuotaError, or clients would wait for ever.
            raise PermissionDeniedError(
                f"the key {owner!r} is limited to {limit} {unit}, and asks for {wanted} at once"
            )
    for limit, used, wanted, unit in shares:
        if limit is not None and used + wanted > limit:
            raise QuotaError(
                f"the key {owner!r} is limited to {limit} {unit}: "
                f"it has {used}, and asks for {wanted} more"
            )


def require_room_for_template(db: Connection, owner: str, name: str) -> None:
    limit = _limits(db, owner).templates
    if limit is not None and name != BASE_TEMPLATE and _templates(db, owner) >= limit:
        # No QuotaError, since waiting does not help.
        raise PermissionDeniedError(
            f"the key {owner!r} is limited to {limit} templates and snapshots: delete some"
        )
