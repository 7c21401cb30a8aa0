"""Templates with all their builds, and how much they are used."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, select, update

from aenv_core.catalog import templates as queries
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.schema import builds, templates, to_datetime
from aenv_core.catalog.snapshots import get_snapshot
from aenv_core.model.errors import NotFoundError
from aenv_core.model.snapshot import ImageCommand
from aenv_core.model.template import Build, LogLine, Overview, Tag, Template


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


def of_owner(db: Connection, owner: str) -> list[Overview]:
    built = builds.alias()
    is_built = templates.c.id.in_(select(built.c.template_id).where(built.c.sandbox_id.is_(None)))
    return _overviews(db, templates.c.owner == owner, is_built)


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

    async def list(self, owner: str) -> Sequence[Overview]:
        return await self._catalog.run(of_owner, owner)

    async def overview(self, owner: str, template: str) -> Overview:
        return await self._catalog.run(of_template, owner, template)

    async def tags(self, owner: str, template: str) -> Sequence[Tag]:
        return await self._catalog.run(queries.get_tags, owner, template)

    async def snapshots(self, owner: str) -> Sequence[Build]:
        return await self._catalog.run(queries.snapshot_builds, owner)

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
