"""Queries on templates, their builds, tags and logs."""

import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Row,
    Update,
    bindparam,
    delete,
    exists,
    func,
    insert,
    select,
    union_all,
    update,
)

from aenv_core.catalog import receipts
from aenv_core.catalog.garbage import DeletionOrder, discard
from aenv_core.catalog.quotas import require_room_for_template
from aenv_core.catalog.record_columns import label_digest
from aenv_core.catalog.schema import (
    build_labels,
    build_logs,
    builds,
    manifests,
    snapshots,
    tags,
    templates,
    to_datetime,
)
from aenv_core.catalog.shipped import missing_template
from aenv_core.catalog.stored import lock
from aenv_core.ids import new_id
from aenv_core.model.errors import ConflictError, NotFoundError
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import RequestKey, Sandbox
from aenv_core.model.template import (
    Build,
    BuildFailure,
    BuildState,
    LogLine,
    SnapshotTerms,
    Tag,
    Template,
)

_BUILDS = select(
    builds, templates.c.owner, templates.c.name, templates.c.created_at.label("template_at")
).join(templates)
_MAX_LOG_OFFSET = 1 << 30
_IS_SNAPSHOT = builds.c.sandbox_id.is_not(None)
_IS_TAGGED = exists().where(tags.c.build_id == builds.c.id)
_OWN = select(templates).where(templates.c.owner == bindparam("owner"))
_WANTED = bindparam("template", type_=templates.c.id.type)
# With OR in place of the union, SQLite reads all of the owner's templates.
NAMED = union_all(_OWN.where(templates.c.id == _WANTED), _OWN.where(templates.c.name == _WANTED))
"""The template of the parameters `owner` and `template`, which is an id or a name."""


def _build(row: Row[Any]) -> Build:
    return Build(
        row.id,
        Template(row.template_id, row.owner, row.name, to_datetime(row.template_at)),
        BuildState(row.state),
        Resources(**row.resources),
        tuple(row.tags),
        to_datetime(row.created_at),
        row.snapshot_id,
        row.failure and BuildFailure(**row.failure),
        row.sandbox_id,
        row.finished_at and to_datetime(row.finished_at),
        row.labels or {},
        row.expires_at and to_datetime(row.expires_at),
    )


def get_template(db: Connection, owner: str, template: str) -> Template:
    row = db.execute(NAMED, {"owner": owner, "template": template}).first()
    if not row:
        raise missing_template(template)
    return Template(row.id, row.owner, row.name, to_datetime(row.created_at))


def _tags(db: Connection, **which: str) -> list[Tag]:
    rows = db.execute(select(tags).filter_by(**which).order_by(tags.c.name))
    return [Tag(row.name, row.build_id, to_datetime(row.created_at)) for row in rows]


def get_tags(db: Connection, owner: str, template: str) -> list[Tag]:
    return _tags(db, template_id=get_template(db, owner, template).id)


def get_build(db: Connection, owner: str, build_id: str) -> Build:
    row = db.execute(_BUILDS.where(builds.c.id == build_id, templates.c.owner == owner)).first()
    if not row:
        raise NotFoundError(f"build {build_id!r} was not found")
    return _build(row)


def ready_build(db: Connection, owner: str, template: str, tag_or_build: str) -> Build:
    template_id = get_template(db, owner, template).id
    tagged = db.scalar(
        select(tags.c.build_id).filter_by(template_id=template_id, name=tag_or_build)
    )
    query = _BUILDS.where(builds.c.id == (tagged or tag_or_build), templates.c.id == template_id)
    row = db.execute(query).first()
    if row and row.state == BuildState.READY:
        return _build(row)
    # Harbor waits for the build when it reads "does not exist".
    state = f": its build is {row.state}" if row else ""
    raise NotFoundError(f"tag {tag_or_build!r} does not exist for template {template!r}{state}")


def add_build(
    db: Connection,
    owner: str,
    node: str,
    name: str,
    names: Sequence[str],
    resources: Resources,
    key: RequestKey | None = None,
    sandbox_id: str | None = None,
) -> Build:
    """Add a waiting build, and its template if new. With no name, the template's id is its name."""
    lock(db)
    try:
        template_id = get_template(db, owner, name).id
        if not sandbox_id:
            db.execute(update(templates).filter_by(id=template_id).values(only_snapshots=False))
    except NotFoundError:
        require_room_for_template(db, owner, name)
        template_id = new_id()
        values = {"id": template_id, "owner": owner, "name": name or template_id}
        first = {"created_at": time.time(), "starts": 0, "only_snapshots": bool(sandbox_id)}
        db.execute(insert(templates).values(**values, **first))
    existing = select(builds.c.id).filter_by(template_id=template_id)
    if sandbox_id and db.scalar(existing.where(~_IS_SNAPSHOT)):
        raise ConflictError(f"{name!r} is a built template: give the snapshot another name")
    # A build that took a snapshot's tag would remove the snapshot, which nothing can make again.
    holders = select(tags.c.build_id).filter_by(template_id=template_id)
    holders = holders.where(tags.c.name.in_(names))
    if not sandbox_id and db.scalar(existing.where(_IS_SNAPSHOT, builds.c.id.in_(holders))):
        raise ConflictError(f"{name!r} is a snapshot: give the build another name, or delete it")
    build_id = str(uuid.uuid4())
    db.execute(
        insert(builds).values(
            id=build_id,
            template_id=template_id,
            node=node,
            sandbox_id=sandbox_id,
            state=BuildState.WAITING,
            resources=asdict(resources),
            tags=list(names),
            published=False,
            revision=0,
            created_at=time.time(),
        )
    )
    return _with_receipt(db, get_build(db, owner, build_id), key)


def _with_receipt(db: Connection, build: Build, key: RequestKey | None) -> Build:
    if key:
        receipts.add_build(db, key, build)
    return build


def _point_tags(db: Connection, build: Build, replaces: Callable[[Build], bool]) -> None:
    for name in build.tags:
        this_tag = (tags.c.template_id == build.template.id) & (tags.c.name == name)
        tagged = select(tags.c.build_id).where(this_tag).scalar_subquery()
        holder = db.execute(_BUILDS.where(builds.c.id == tagged)).first()
        if holder and not replaces(_build(holder)):
            continue
        db.execute(delete(tags).where(this_tag))
        tag = {"template_id": build.template.id, "name": name, "build_id": build.id}
        db.execute(insert(tags).values(**tag, created_at=time.time()))


def begin_build(
    db: Connection, owner: str, node: str, build_id: str, digest: str
) -> tuple[Build, bool]:
    """Start a waiting build. Safe to repeat. The flag says that the build now runs on `node`."""
    lock(db)
    build = get_build(db, owner, build_id)
    if build.state != BuildState.WAITING:
        row = db.execute(select(builds).filter_by(id=build_id)).one()
        if row.recipe_digest != digest:
            raise ConflictError(f"build {build_id} has started already, with another recipe")
        return build, build.state == BuildState.BUILDING and row.node == node
    values = {"state": BuildState.BUILDING, "recipe_digest": digest, "node": node}
    db.execute(update(builds).filter_by(id=build_id).values(values))
    _point_tags(db, build, replaces=lambda _: False)
    return get_build(db, owner, build_id), True


def _unfinished(build_id: str) -> Update:
    return update(builds).filter_by(id=build_id, finished_at=None)


def finish_build(db: Connection, build: Build, snapshot_id: str) -> list[Build]:
    """Mark a build ready. Returns the snapshots that it replaces, which are removed."""
    lock(db)
    values = {"state": BuildState.READY, "snapshot_id": snapshot_id, "finished_at": time.time()}
    if not db.execute(_unfinished(build.id).values(values)).rowcount:
        return []  # the node was declared lost, and the caller was told that the build failed
    # A slow build does not undo one that was asked for later.
    ready, asked_at = BuildState.READY, build.created_at
    _point_tags(db, build, lambda held: held.state != ready or held.created_at <= asked_at)
    return remove_untagged_snapshots(db, build.template)


def add_snapshot_build(
    db: Connection,
    sandbox: Sandbox,
    name: str,
    tag: str,
    snapshot_id: str,
    key: RequestKey | None = None,
    terms: SnapshotTerms | None = None,
) -> tuple[Build, list[Build]]:
    """Returns the new build, and any earlier snapshot under that tag, which is removed."""
    owner = sandbox.owner
    build = add_build(db, owner, sandbox.node, name, [tag], sandbox.resources, None, sandbox.id)
    terms = terms or SnapshotTerms()
    seconds = terms.lifetime_seconds
    expires_at = None if seconds is None else to_datetime(time.time() + seconds)
    label_snapshot(db, build.id, {**sandbox.labels, **terms.labels}, expires_at)
    replaced = finish_build(db, build, snapshot_id)
    return _with_receipt(db, get_build(db, owner, build.id), key), replaced


def label_snapshot(
    db: Connection, build_id: str, labels: Mapping[str, str], expires_at: datetime | None
) -> None:
    """Once, when the snapshot's build is added."""
    if labels or expires_at:
        values = {"labels": dict(labels), "expires_at": expires_at and expires_at.timestamp()}
        db.execute(update(builds).filter_by(id=build_id).values(values))
    if rows := [{"build_id": build_id, "digest": label_digest(*each)} for each in labels.items()]:
        db.execute(insert(build_labels), rows)


def listed_builds(db: Connection, *only: ColumnElement[bool]) -> list[Build]:
    """The matching builds, newest first, each with the tags that now point at it."""
    leading = defaultdict(list)
    pairs = select(tags.c.build_id, tags.c.name).select_from(builds.join(templates))
    pairs = pairs.join(tags, tags.c.build_id == builds.c.id).where(*only)
    for build_id, name in db.execute(pairs.order_by(tags.c.created_at, tags.c.name)):
        leading[build_id].append(name)
    rows = db.execute(_BUILDS.where(*only).order_by(builds.c.created_at.desc()))
    return [replace(_build(row), tags=tuple(leading[row.id])) for row in rows]


def add_tags(
    db: Connection, owner: str, template: str, tag_or_build: str, names: Sequence[str]
) -> tuple[Build, list[Build]]:
    """Returns the build, and the snapshots that have lost their last tag, which are removed."""
    lock(db)
    build = replace(ready_build(db, owner, template, tag_or_build), tags=tuple(names))
    _point_tags(db, build, replaces=lambda held: held.id != build.id)
    _outdate_manifests(db, build.template)
    return build, remove_untagged_snapshots(db, build.template)


def remove_tags(db: Connection, owner: str, name: str, names: Sequence[str]) -> list[Build]:
    """Returns the snapshots that have lost their last tag, which are removed."""
    lock(db)
    template = get_template(db, owner, name)
    db.execute(delete(tags).where(tags.c.template_id == template.id, tags.c.name.in_(names)))
    _outdate_manifests(db, template)
    removed = remove_untagged_snapshots(db, template)
    _remove_if_empty(db, template)
    return removed


def _remove_if_empty(db: Connection, template: Template) -> None:
    if not db.execute(select(builds.c.id).filter_by(template_id=template.id).limit(1)).first():
        db.execute(delete(templates).filter_by(id=template.id))


def _outdate_manifests(db: Connection, template: Template) -> None:
    """Have the template's manifests written again, since they hold its tags.

    A new build that takes a tag needs none of this: in a rebuild, the later claim to a tag wins.
    """
    outdated = {"published": False, "revision": builds.c.revision + 1}
    db.execute(update(builds).filter_by(template_id=template.id).values(outdated))


def _remove_builds(db: Connection, template: Template, *only: ColumnElement[bool]) -> list[Build]:
    rows = db.execute(_BUILDS.where(templates.c.id == template.id, *only)).all()
    for row in rows:
        if row.state == BuildState.BUILDING:
            raise ConflictError(f"template {template.name!r} is being built: wait until that ends")
        for table in (tags, build_logs):
            db.execute(delete(table).filter_by(build_id=row.id))
        db.execute(delete(builds).filter_by(id=row.id))
    return [_build(row) for row in rows]


def remove_untagged_snapshots(db: Connection, template: Template) -> list[Build]:
    return _remove_builds(db, template, _IS_SNAPSHOT, ~_IS_TAGGED)


def remove_superseded(db: Connection, template: Template) -> list[Build]:
    """Remove the builds that have ended and have no tag, and the template if none is left."""
    lock(db)
    removed = _remove_builds(db, template, builds.c.finished_at.is_not(None), ~_IS_TAGGED)
    _remove_if_empty(db, template)
    return removed


def remove_snapshots(db: Connection, build_ids: Sequence[str]) -> list[Build]:
    """Returns those of the snapshots that still existed."""
    lock(db)
    removed = []
    for row in db.execute(_BUILDS.where(builds.c.id.in_(build_ids))).all():
        template = _build(row).template
        removed += _remove_builds(db, template, builds.c.id == row.id)
        _remove_if_empty(db, template)
    return removed


def expired_snapshots(db: Connection, limit: int) -> Sequence[str]:
    due = select(builds.c.id).where(builds.c.expires_at <= time.time())
    return db.scalars(due.limit(limit)).all()


def remove_template(db: Connection, owner: str, name: str, tag: str | None) -> list[Build]:
    """Remove a template, or only `tag` if it has others. Returns the builds that are removed."""
    lock(db)
    template = get_template(db, owner, name)
    own_tags = tags.c.template_id == template.id
    if tag:
        if not db.execute(delete(tags).where(own_tags, tags.c.name == tag)).rowcount:
            raise NotFoundError(f"tag {tag!r} does not exist for template {name!r}")
        if db.execute(select(tags).where(own_tags)).first():
            _outdate_manifests(db, template)
            return remove_untagged_snapshots(db, template)
    removed = _remove_builds(db, template)
    db.execute(delete(templates).filter_by(id=template.id))
    return removed


def fail_build(db: Connection, build_id: str, failure: BuildFailure) -> None:
    values = {"state": BuildState.FAILED, "failure": asdict(failure), "finished_at": time.time()}
    lock(db)
    if db.execute(_unfinished(build_id).values(values)).rowcount:
        db.execute(delete(tags).filter_by(build_id=build_id))


def fail_unfinished(db: Connection, node: str, failure: BuildFailure) -> None:
    unfinished = select(builds.c.id).filter_by(node=node, state=BuildState.BUILDING)
    for build_id in db.scalars(unfinished).all():
        fail_build(db, build_id, failure)


def unpublished(db: Connection, node: str) -> list[Build]:
    """The ready builds to copy to the store: the node's own, and any that lack only a manifest."""
    is_stored = select(snapshots.c.stored).filter_by(id=builds.c.snapshot_id).scalar_subquery()
    is_possible = (builds.c.node == node) | is_stored
    waiting = builds.c.state == BuildState.READY, ~builds.c.published, is_possible
    return [_build(row) for row in db.execute(_BUILDS.where(*waiting))]


def tags_to_publish(db: Connection, build_id: str) -> tuple[int, list[Tag]]:
    """Returns the revision of a build's next manifest, and the tags that it is to hold."""
    found = _tags(db, build_id=build_id)
    return db.scalar(select(builds.c.revision).filter_by(id=build_id)) or 0, found


def mark_published(db: Connection, build_id: str, revision: int, key: str) -> None:
    """Note that the manifest `key` is stored. The build's earlier manifests become garbage."""
    lock(db)
    this = update(builds).filter_by(id=build_id, revision=revision)
    if db.execute(this.values(published=True)).rowcount:
        earlier = delete(manifests).where(
            manifests.c.subject_id == build_id, manifests.c.key != key
        )
        discard(db, DeletionOrder.MANIFEST, db.scalars(earlier.returning(manifests.c.key)).all())


def add_logs(db: Connection, build_id: str, lines: Sequence[LogLine]) -> None:
    if not db.scalar(select(builds.c.id).filter_by(id=build_id)):
        return  # a pull was removed when its node was declared lost, and that node runs on
    last = db.scalar(select(func.max(build_logs.c.position)).filter_by(build_id=build_id))
    first = 0 if last is None else last + 1
    rows = [
        {"position": at, "at": line.at.timestamp(), "level": line.level, "message": line.message}
        for at, line in enumerate(lines, first)
    ]
    db.execute(insert(build_logs).values(build_id=build_id), rows)


def get_logs(db: Connection, owner: str, build_id: str, offset: int, limit: int) -> list[LogLine]:
    get_build(db, owner, build_id)
    offset = min(offset, _MAX_LOG_OFFSET)
    query = select(build_logs).filter_by(build_id=build_id).where(build_logs.c.position >= offset)
    rows = db.execute(query.order_by(build_logs.c.position).limit(limit))
    return [LogLine(to_datetime(row.at), row.level, row.message) for row in rows]
