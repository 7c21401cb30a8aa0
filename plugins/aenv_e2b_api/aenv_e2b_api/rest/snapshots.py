"""Takes and lists snapshots. They are used and deleted as templates."""

from pydantic import StrictBool

from aenv_core.interfaces.platform import Platform
from aenv_core.model.template import Build
from aenv_e2b_api.exchange import Exchange
from aenv_e2b_api.rest import views
from aenv_e2b_api.rest.idempotency import Replies
from aenv_e2b_api.rest.paging import page_of
from aenv_e2b_api.schema import Message


class NewSnapshot(Message):
    name: str | None = None
    memory: StrictBool = True


class SnapshotRoutes:
    def __init__(self, platform: Platform, max_body: int) -> None:
        self._platform = platform
        self._max_body = max_body
        self._replies = Replies[views.View]()

    async def create(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        payload = await exchange.body(self._max_body)
        body = NewSnapshot.parse(payload)

        async def take() -> views.View:
            sandboxes = self._platform.sandboxes
            build = await sandboxes.snapshot(owner, sandbox_id, body.name, memory=body.memory)
            return views.snapshot(build)

        if key := exchange.header(b"idempotency-key"):
            view = await self._replies.once(owner, key, sandbox_id.encode() + payload, take)
        else:
            view = await take()
        await exchange.reply(201, view)

    async def list(self, exchange: Exchange, owner: str) -> None:
        query = exchange.query("sandboxID", "name", "limit", "nextToken")
        name, _, tag = query.get("name", "").partition(":")

        def is_wanted(build: Build) -> bool:
            return (
                query.get("sandboxID", "") in ("", build.sandbox_id)
                and name in ("", build.template.name, build.template.id)
                and tag in ("", *build.tags)
            )

        found = filter(is_wanted, await self._platform.templates.snapshots(owner))
        page, headers = page_of(found, lambda build: (build.created_at, build.id), query, 100)
        await exchange.reply(200, [views.snapshot(build) for build in page], headers)
