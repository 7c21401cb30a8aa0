"""Lists sandboxes, filtered and in pages."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from aenv_core.interfaces.platform import Platform, Templates
from aenv_core.model.errors import InvalidRequestError, NotFoundError
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.exchange import Exchange, parse_query, whole_number
from aenv_e2b_api.rest import views

Filter = Callable[[Sandbox], bool]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TOKEN = re.compile(r"([0-9]{1,19})-([a-z0-9]+)")


async def list_sandboxes(
    platform: Platform, exchange: Exchange, owner: str, default_limit: int | None
) -> None:
    query = exchange.query(
        "metadata", "state", "template", "startedAfter", "order", "limit", "nextToken"
    )
    limit = whole_number("limit", query["limit"], 1) if "limit" in query else default_limit
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise InvalidRequestError(f"order must be asc or desc, not {order!r}")

    filters = [_has_labels(query.get("metadata", "")), _in_states(query.get("state", "running"))]
    if "startedAfter" in query:
        filters.append(_started_after(query["startedAfter"]))
    if "template" in query:
        filters.append(await _of_template(platform.templates, owner, query["template"]))
    if query.get("nextToken"):
        filters.append(_beyond(query["nextToken"], ascending=order == "asc"))

    found = [s for s in await platform.sandboxes.list(owner) if all(keep(s) for keep in filters)]
    found.sort(key=_position, reverse=order == "desc")
    page = found[:limit]
    headers = []
    if len(page) < len(found):
        headers.append((b"x-next-token", "{}-{}".format(*_position(page[-1])).encode()))
    await exchange.reply(200, [views.summary(sandbox) for sandbox in page], headers)


def _position(sandbox: Sandbox) -> tuple[int, str]:
    """A page token is a position, so it stays good while sandboxes come and go."""
    return (sandbox.started_at - _EPOCH) // timedelta(microseconds=1), sandbox.id


def _beyond(token: str, *, ascending: bool) -> Filter:
    parts = _TOKEN.fullmatch(token)
    if not parts:
        raise InvalidRequestError("nextToken is not one that this server gave")
    last = int(parts[1]), parts[2]
    return lambda sandbox: _position(sandbox) > last if ascending else _position(sandbox) < last


def _has_labels(metadata: str) -> Filter:
    # The SDKs quote each key and value, and then encode the lot as a query.
    wanted: Mapping[str, str] = {unquote(k): unquote(v) for k, v in parse_query(metadata)}
    return lambda sandbox: wanted.items() <= sandbox.labels.items()


def _in_states(text: str) -> Filter:
    states = set(text.split(","))
    if unknown := states - {"running", "paused"}:
        raise InvalidRequestError(f"state must be running or paused, not {min(unknown)!r}")
    return lambda sandbox: "running" in states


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
