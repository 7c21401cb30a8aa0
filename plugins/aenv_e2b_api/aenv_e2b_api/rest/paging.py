"""Pages of a listing. A token is a position, so it stays valid while items come and go."""

import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeVar

from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.sandbox import SandboxPage
from aenv_e2b_api.rest.routing import ApiCall
from aenv_e2b_api.schema import Query, QueryCount

T = TypeVar("T")
Position = tuple[datetime, str]
"""An item's time and id, by which a listing is ordered."""

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MOST = 1 << 62
_TOKEN = re.compile(r"([0-9]{1,19})-([a-z0-9-]+)")


class Paging(Query):
    limit: QueryCount | None = 100
    next_token: str = ""
    """The X-Next-Token header of the page before."""
    order: Literal["asc", "desc"] = "desc"

    def last_position(self) -> Position | None:
        """Where the page before has ended."""
        if not self.next_token:
            return None
        if parts := _TOKEN.fullmatch(self.next_token):
            with suppress(OverflowError):
                return EPOCH + int(parts[1]) * _MICROSECOND, parts[2]
        raise InvalidRequestError("nextToken is not one that this server gave")

    def to_read(self) -> SandboxPage:
        """The items for `first_page`: one more than the limit, to tell whether a page follows."""
        one_more = self.limit and min(self.limit, _MOST) + 1
        return SandboxPage(one_more, self.last_position(), oldest_first=self.order == "asc")

    def page(self, call: ApiCall, items: Iterable[T], position: Callable[[T], Position]) -> list[T]:
        """Select one page of `items`. If more follow, add X-Next-Token to the reply."""
        rising = self.order == "asc"
        if last := self.last_position():
            items = [i for i in items if (position(i) > last if rising else position(i) < last)]
        return self.first_page(call, sorted(items, key=position, reverse=not rising), position)

    def first_page(
        self, call: ApiCall, found: Sequence[T], position: Callable[[T], Position]
    ) -> list[T]:
        """`page` for items that are in order, and that all follow the page before."""
        page = list(found[: self.limit])
        if len(page) < len(found):
            moment, name = position(page[-1])
            token = f"{(moment - EPOCH) // _MICROSECOND}-{name}"
            call.headers.append((b"x-next-token", token.encode()))
        return page
