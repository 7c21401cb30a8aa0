"""Lists sandboxes, filtered and in pages."""

from collections.abc import Callable, Mapping
from datetime import datetime
from urllib.parse import unquote

from aenv_core.interfaces.platform import Platform, Templates
from aenv_core.model.errors import InvalidRequestError, NotFoundError
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.exchange import Exchange, parse_query
from aenv_e2b_api.rest import views
from aenv_e2b_api.rest.paging import page_of

Filter = Callable[[Sandbox], bool]


async def list_sandboxes(
    platform: Platform,
    exchange: Exchange,
    owner: str,
    default_limit: int | None,
    default_states: str,
) -> None:
    query = exchange.query(
        "metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"
    )
    states = query.get("state") or default_states
    filters = [_has_labels(query.get("metadata", "")), _in_states(states)]
    if "startedAfter" in query:
        filters.append(_started_after(query["startedAfter"]))
    if "template" in query:
        filters.append(await _of_template(platform.templates, owner, query["template"]))

    found = [s for s in await platform.sandboxes.list(owner) if all(keep(s) for keep in filters)]
    page, headers = page_of(found, lambda s: (s.started_at, s.id), query, default_limit)
    await exchange.reply(200, [views.summary(sandbox) for sandbox in page], headers)


def _has_labels(metadata: str) -> Filter:
    # The SDKs quote each key and value, and then encode the lot as a query.
    wanted: Mapping[str, str] = {unquote(k): unquote(v) for k, v in parse_query(metadata)}
    return lambda sandbox: wanted.items() <= sandbox.labels.items()


def _in_states(text: str) -> Filter:
    states = set(text.split(","))
    if unknown := states - {"running", "paused"}:
        raise InvalidRequestError(f"state must be running or paused, not {min(unknown)!r}")
    return lambda sandbox: sandbox.state in states


def _started_after(text: str) -> Filter:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    if moment is None or moment.tzinfo is None:
        raise InvalidRequestError(f"startedAfter must be an RFC 3339 time, not {text!r}")
    return lambda sandbox: sandbox.started_at >= moment


async def _of_template(templates: Templates, owner: str, reference: str) -> Filter:
    name, _, tag = reference.partition(":")
    if not tag:
        return lambda sandbox: name in (sandbox.template_id, sandbox.template_name)
    try:
        tags = await templates.tags(owner, name)
    except NotFoundError:
        return lambda sandbox: False
    build_id = next((known.build_id for known in tags if known.name == tag), tag)
    return lambda sandbox: sandbox.build_id == build_id
