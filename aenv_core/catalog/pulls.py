"""Queries on the templates that are made of images, and on the nodes that have fetched ahead."""

import time
from collections.abc import Callable
from contextlib import suppress

from sqlalchemy import Connection, delete, insert, select

from aenv_core.catalog import templates as queries
from aenv_core.catalog.schema import builds, prefetches, templates
from aenv_core.catalog.stored import lock
from aenv_core.model.errors import NotFoundError
from aenv_core.model.machine import Resources
from aenv_core.model.template import DEFAULT_TAG, Build, BuildFailure, BuildState

_PREFERRED_SECONDS = 3600
# Begins a pull's recipe digest. The template's name cannot tell, since a user may give any name.
_PULL_MARK = "pull:"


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
    found = select(builds.c.id).filter_by(id=build_id, recipe_digest=_PULL_MARK + digest)
    return bool(db.scalar(found))


def begin(
    db: Connection,
    owner: str,
    node: str,
    name: str,
    size_for: Callable[[Build | None], Resources],
    digest: str,
) -> tuple[Build, bool]:
    """The build for this content: ready, under way, or new. The flag says that `node` runs it.

    A build under way may have other content. Its caller waits for the end, and then asks again.
    `size_for` gets the template's present build, which another pull may have just made.
    """
    lock(db)
    ready = pulled(db, owner, name)
    resources = size_for(ready)
    if ready and ready.resources == resources and has_content(db, ready.id, digest):
        return ready, False
    with suppress(NotFoundError):
        template_id = queries.get_template(db, owner, name).id
        of_template = select(builds).filter_by(template_id=template_id)
        for row in db.execute(of_template).all():
            if row.state == BuildState.BUILDING:
                return queries.get_build(db, owner, row.id), row.node == node
    build = queries.add_build(db, owner, node, name, [DEFAULT_TAG], resources)
    return queries.begin_build(db, owner, node, build.id, _PULL_MARK + digest)


def remove_unfinished(db: Connection, node: str, failure: BuildFailure) -> None:
    """Remove the pulls that `node` was running, so that they use up none of a key's templates."""
    lock(db)
    unfinished = select(builds.c.id, templates.c.owner).join(templates)
    only = builds.c.node == node, builds.c.state == BuildState.BUILDING
    is_pull = builds.c.recipe_digest.startswith(_PULL_MARK)
    for build_id, owner in db.execute(unfinished.where(*only, is_pull)).all():
        queries.fail_build(db, build_id, failure)
        queries.remove_superseded(db, queries.get_build(db, owner, build_id).template)


def note_prefetch(db: Connection, build_id: str, node: str) -> None:
    """Have gateways prefer `node` for the build's sandboxes, for a while."""
    lock(db)
    now = time.time()
    db.execute(delete(prefetches).where(prefetches.c.expires_at < now))
    db.execute(delete(prefetches).filter_by(build_id=build_id, node=node))
    if db.scalar(select(builds.c.id).filter_by(id=build_id)):
        row = {"build_id": build_id, "node": node, "expires_at": now + _PREFERRED_SECONDS}
        db.execute(insert(prefetches), row)
