"""What a gateway must know of a template to place its sandboxes."""

import time
from dataclasses import dataclass

from pydantic import TypeAdapter
from sqlalchemy import Connection, bindparam, func, select

from aenv_core.catalog.schema import builds, prefetches, snapshots, tags
from aenv_core.catalog.templates import NAMED, ready_build
from aenv_core.model.machine import Resources
from aenv_core.model.snapshot import Snapshot

_SNAPSHOT = TypeAdapter(Snapshot)
_TEMPLATE = NAMED.subquery()
_TAG = bindparam("tag", type_=tags.c.name.type)
_TAGGED = select(tags.c.build_id).where(tags.c.template_id == _TEMPLATE.c.id, tags.c.name == _TAG)
_PREFERRED = select(func.aggregate_strings(prefetches.c.node, "\n")).where(
    prefetches.c.build_id == builds.c.id, prefetches.c.expires_at > bindparam("now")
)
# One query, since it is on the path of every create.
_RESOLVE = (
    select(
        builds.c.template_id,
        builds.c.id,
        builds.c.resources,
        snapshots.c.content,
        snapshots.c.node,
        snapshots.c.stored,
        _PREFERRED.scalar_subquery().label("preferred"),
    )
    .select_from(_TEMPLATE.join(builds, builds.c.template_id == _TEMPLATE.c.id).join(snapshots))
    .where(
        builds.c.id == func.coalesce(_TAGGED.correlate(_TEMPLATE).scalar_subquery(), _TAG),
    )
)


@dataclass(frozen=True)
class ResolvedTemplate:
    """The ready build that a template's name and tag lead to."""

    reference: str
    """`template:build`, which names this build even if the tag moves."""
    resources: Resources
    snapshot: Snapshot
    only_on: str | None
    """The node that has the snapshot, or None once the snapshot is in the store."""
    preferred: frozenset[str] = frozenset()
    """The nodes that have fetched the build ahead."""


def resolve_template(
    db: Connection, owner: str, template: str, tag_or_build: str
) -> ResolvedTemplate:
    wanted = {"owner": owner, "template": template, "tag": tag_or_build, "now": time.time()}
    row = db.execute(_RESOLVE, wanted).first()
    if not row:  # `ready_build` raises the exact error, unless the build has just become ready
        build = ready_build(db, owner, template, tag_or_build)
        return resolve_template(db, owner, build.template.id, build.id)
    snapshot, only_on = _SNAPSHOT.validate_python(row.content), None if row.stored else row.node
    preferred = frozenset((row.preferred or "").splitlines())
    return ResolvedTemplate(
        f"{row.template_id}:{row.id}", Resources(**row.resources), snapshot, only_on, preferred
    )
