"""Queries on the templates that are made of images, and on the nodes that have fetched ahead."""

import time
from contextlib import suppress

from sqlalchemy import Connection, delete, insert, select

from aenv_core.catalog import templates as queries
from aenv_core.catalog.schema import builds, prefetches
from aenv_core.catalog.stored import lock
from aenv_core.model.errors import NotFoundError
from aenv_core.model.machine import Resources
from aenv_core.model.template import DEFAULT_TAG, Build, BuildState

_PREFERRED_SECONDS = 3600


def has_template(db: Connection, owner: str, name: str, tag: str | None) -> bool:
    """Whether the template exists, and has `tag` as a tag or a build."""
    try:
        template = queries.get_template(db, owner, name)
    except NotFoundError:
        return False
    if tag is None or db.scalar(select(builds.c.id).filter_by(id=tag, template_id=template.id)):
        return True
    return any(each.name == tag for each in queries.get_tags(db, owner, template.id))


def pulled(db: Connection, owner: str, name: str) -> Build | None:
    with suppress(NotFoundError):
        return queries.ready_build(db, owner, name, DEFAULT_TAG)
    return None


def has_content(db: Connection, build_id: str, digest: str) -> bool:
    return bool(db.scalar(select(builds.c.id).filter_by(id=build_id, recipe_digest=digest)))


def begin(
    db: Connection, owner: str, node: str, name: str, resources: Resources, digest: str
) -> tuple[Build, bool]:
    """The build for this content: ready, under way, or new. The flag says that `node` runs it.

    A build under way may have other content. Its caller waits for the end, and then asks again.
    """
    lock(db)
    ready = pulled(db, owner, name)
    if ready and ready.resources == resources and has_content(db, ready.id, digest):
        return ready, False
    with suppress(NotFoundError):
        template_id = queries.get_template(db, owner, name).id
        of_template = select(builds).filter_by(template_id=template_id)
        for row in db.execute(of_template).all():
            if row.state == BuildState.BUILDING:
                return queries.get_build(db, owner, row.id), row.node == node
    build = queries.add_build(db, owner, node, name, [DEFAULT_TAG], resources)
    return queries.begin_build(db, owner, node, build.id, digest)


def note_prefetch(db: Connection, build_id: str, node: str) -> None:
    """Have gateways prefer `node` for the build's sandboxes, for a while."""
    lock(db)
    now = time.time()
    db.execute(delete(prefetches).where(prefetches.c.expires_at < now))
    db.execute(delete(prefetches).filter_by(build_id=build_id, node=node))
    if db.scalar(select(builds.c.id).filter_by(id=build_id)):
        row = {"build_id": build_id, "node": node, "expires_at": now + _PREFERRED_SECONDS}
        db.execute(insert(prefetches), row)
