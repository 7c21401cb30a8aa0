"""Templates with all their builds, and how much they are used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from sqlalchemy import ColumnElement, Connection, select, update

from aenv_core.catalog import template_pages
from aenv_core.catalog import templates as queries
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.schema import builds, templates, to_datetime
from aenv_core.catalog.snapshots import get_snapshot
from aenv_core.model.errors import NotFoundError
from aenv_core.model.sandbox import SandboxPage
from aenv_core.model.snapshot import ImageCommand
from aenv_core.model.template import Build, LogLine, Overview, SnapshotFilter, Tag, Template

_IDS_AT_ONCE = 1000


def _overviews(db: Connection, *only: ColumnElement[bool]) -> list[Overview]:
    grouped = defaultdict(list)
    for build in queries.listed_builds(db, *only):
        grouped[build.template.id].append(build)
    rows = db.execute(select(templates).where(*only).order_by(templates.c.created_at.desc()))
    found = []
    for row in rows:
        if own := grouped[row.id]:
            last_start = row.last_started_at and to_datetime(row.last_started_at)
            found.append(Overview(own[0].template, own, row.starts, last_start))
    return found


def _in_parts(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[at : at + _IDS_AT_ONCE] for at in range(0, len(ids), _IDS_AT_ONCE))


def of_owner(db: Connection, owner: str, page: SandboxPage) -> list[Overview]:
    ids = template_pages.template_ids(db, owner, page)
    parts = (_overviews(db, templates.c.id.in_(part)) for part in _in_parts(ids))
    found = {each.template.id: each for part in parts for each in part}
    return [found[each] for each in ids if each in found]


def snapshots_of(
    db: Connection, owner: str, wanted: SnapshotFilter, page: SandboxPage
) -> list[Build]:
    if wanted.template:
        try:
            wanted = replace(wanted, template=queries.get_template(db, owner, wanted.template).id)
        except NotFoundError:
            return []
    ids = template_pages.snapshot_ids(db, owner, wanted, page)
    parts = (queries.listed_builds(db, builds.c.id.in_(part)) for part in _in_parts(ids))
    found = {each.id: each for part in parts for each in part if each.tags}
    return [found[each] for each in ids if each in found]


def of_template(db: Connection, owner: str, template: str) -> Overview:
    return _overviews(db, templates.c.id == queries.get_template(db, owner, template).id)[0]


def add_starts(db: Connection, starts: Mapping[str, tuple[int, float]]) -> None:
    """`starts` maps a template's id to its count of new starts, and the time of the last."""
    for template_id, (count, last) in sorted(starts.items()):
        values = {"starts": templates.c.starts + count, "last_started_at": last}
        db.execute(update(templates).filter_by(id=template_id).values(values))


@dataclass(eq=False)
class TemplateReads:
    """The methods of `Templates` that only read the catalog. Nodes and gateways share them."""

    _catalog: Catalog

    async def get(self, owner: str, template: str) -> Template:
        return await self._catalog.run(queries.get_template, owner, template)

    async def list(self, owner: str, page: SandboxPage | None = None) -> Sequence[Overview]:
        return await self._catalog.run(of_owner, owner, page or SandboxPage())

    async def count(self, owner: str) -> int:
        return await self._catalog.run(template_pages.count_templates, owner)

    async def overview(self, owner: str, template: str) -> Overview:
        return await self._catalog.run(of_template, owner, template)

    async def tags(self, owner: str, template: str) -> Sequence[Tag]:
        return await self._catalog.run(queries.get_tags, owner, template)

    async def snapshots(
        self, owner: str, wanted: SnapshotFilter | None = None, page: SandboxPage | None = None
    ) -> Sequence[Build]:
        chosen = wanted or SnapshotFilter(), page or SandboxPage()
        return await self._catalog.run(snapshots_of, owner, *chosen)

    async def get_build(self, owner: str, build_id: str) -> Build:
        return await self._catalog.run(queries.get_build, owner, build_id)

    async def command(self, owner: str, build_id: str) -> ImageCommand:
        command = None
        if snapshot_id := (await self.get_build(owner, build_id)).snapshot_id:
            command = (await self._catalog.run(get_snapshot, snapshot_id)).start.left_to_client
        if not command:
            raise NotFoundError(f"build {build_id} is not ready, or runs its entry point itself")
        return command

    async def has_memory(self, owner: str, build_id: str) -> bool:
        snapshot_id = (await self.get_build(owner, build_id)).snapshot_id
        return bool(snapshot_id and (await self._catalog.run(get_snapshot, snapshot_id)).memory)

    async def logs(self, owner: str, build_id: str, offset: int, limit: int) -> Sequence[LogLine]:
        return await self._catalog.run(queries.get_logs, owner, build_id, offset, limit)
