"""Lists sandboxes, filtered and in pages."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Literal
from urllib.parse import unquote

from pydantic import Field

from aenv_core.model.errors import NotFoundError
from aenv_core.model.sandbox import SandboxFilter, SandboxPage, SandboxState
from aenv_e2b_api.exchange import parse_query
from aenv_e2b_api.rest import views
from aenv_e2b_api.rest.paging import Paging
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.schema import CommaList, Query, QueryCount, QueryTime


class LabelQuery(Query):
    metadata: str = ""
    """Pairs as in a query, with each key and value percent-encoded once more."""

    def labels(self) -> dict[str, str]:
        return {unquote(key): unquote(value) for key, value in parse_query(self.metadata)}


class SandboxQuery(LabelQuery, Paging):
    state: CommaList[Literal["running", "paused"]] = Field(default_factory=list)
    template: str = ""
    started_after: QueryTime | None = None


class UnlimitedSandboxQuery(SandboxQuery):
    limit: QueryCount | None = None


@route("GET /v2/sandboxes")
async def list_sandboxes(call: ApiCall, query: SandboxQuery) -> list[views.SandboxSummary]:
    """List running and paused sandboxes."""
    return await _list(call, query, query.state or ["running", "paused"])


@route("GET /sandboxes")
async def list_sandboxes_v1(
    call: ApiCall, query: UnlimitedSandboxQuery
) -> list[views.SandboxSummary]:
    """List running sandboxes, or those in the given states."""
    return await _list(call, query, query.state or ["running"])


async def _list(
    call: ApiCall, query: SandboxQuery, states: Sequence[str]
) -> list[views.SandboxSummary]:
    wanted = SandboxFilter(
        tuple(map(SandboxState, states)),
        query.labels(),
        # A sandbox that started from an image has the whole reference as its template's name.
        template=query.template.removesuffix(":") if query.template else None,
        build_id=await _tagged_build(call, query.template),
        started_after=query.started_after,
    )
    one_more = query.limit and query.limit + 1  # it tells whether another page follows
    page = SandboxPage(one_more, query.last_position(), oldest_first=query.order == "asc")
    found = await call.sandboxes.search(call.owner, wanted, page)
    if "running" in states:
        if page.after or len(found) == one_more:
            only_running = replace(wanted, states=(SandboxState.RUNNING,))
            running = await call.sandboxes.count_matches(call.owner, only_running)
        else:
            running = sum(sandbox.state == SandboxState.RUNNING for sandbox in found)
        call.headers.append((b"x-total-running", b"%d" % running))
    return list(map(views.summary, query.first_page(call, found, lambda s: (s.started_at, s.id))))


async def _tagged_build(call: ApiCall, reference: str) -> str | None:
    name, _, tag = reference.partition(":")
    if tag:
        with suppress(NotFoundError):
            tags = await call.templates.tags(call.owner, name)
            return next((known.build_id for known in tags if known.name == tag), tag)
    return None
