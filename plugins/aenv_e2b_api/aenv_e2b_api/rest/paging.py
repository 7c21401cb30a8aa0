"""Pages of a listing. A token is a position, so it stays good while items come and go."""

import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from aenv_core.model.errors import InvalidRequestError
from aenv_e2b_api.exchange import Headers, whole_number

T = TypeVar("T")

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TOKEN = re.compile(r"([0-9]{1,19})-([a-z0-9-]+)")


def page_of(
    items: Iterable[T],
    time_and_id: Callable[[T], tuple[datetime, str]],
    query: Mapping[str, str],
    default_limit: int | None,
) -> tuple[list[T], Headers]:
    """What `order`, `limit` and `nextToken` select, and the header that leads to the rest."""
    limit = whole_number("limit", query["limit"], 1) if "limit" in query else default_limit
    order = query.get("order", "desc")
    if order not in ("asc", "desc"):
        raise InvalidRequestError(f"order must be asc or desc, not {order!r}")

    def position(item: T) -> tuple[int, str]:
        moment, name = time_and_id(item)
        return (moment - _EPOCH) // timedelta(microseconds=1), name

    if token := query.get("nextToken"):
        parts = _TOKEN.fullmatch(token)
        if not parts:
            raise InvalidRequestError("nextToken is not one that this server gave")
        last = int(parts[1]), parts[2]
        items = [i for i in items if (position(i) > last if order == "asc" else position(i) < last)]
    found = sorted(items, key=position, reverse=order == "desc")
    page = found[:limit]
    if len(page) == len(found):
        return page, []
    return page, [(b"x-next-token", "{}-{}".format(*position(page[-1])).encode())]
