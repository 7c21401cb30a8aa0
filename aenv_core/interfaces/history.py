"""What has happened to an owner's sandboxes, for as long as the settings keep it."""

from collections.abc import Sequence
from typing import Protocol

from aenv_core.model.receipt import Receipt
from aenv_core.model.record import MAX_PAGE, Event, Record, RecordQuery, TaskSummary
from aenv_core.model.sandbox import RequestKey


class History(Protocol):
    """A `limit` is from 1 to `MAX_PAGE`. A token or cursor of another making is invalid."""

    async def records(
        self, owner: str, query: RecordQuery, limit: int, token: str | None = None
    ) -> tuple[Sequence[Record], str | None]:
        """The last ended first, without their logs, and the token of the next page if there is one.

        `Sandboxes.record` gives a single one, also of a sandbox that lives.
        """

    async def summarize(
        self, owner: str, query: RecordQuery, most: int = MAX_PAGE
    ) -> Sequence[TaskSummary]:
        """The tasks with the most faults first."""

    async def receipt(self, owner: str, key: RequestKey) -> Receipt | None:
        """What the request with this key made. Raises ConflictError if that was another request.

        A create's receipt lasts as long as its sandbox, and any other for a week.
        """

    async def events(
        self, owner: str, cursor: str | None, limit: int
    ) -> tuple[Sequence[Event], str]:
        """Those after the cursor, oldest first, and the cursor to go on from. It does not wait.

        None stands for now, and "0" for the oldest that is kept. No event is ever skipped.
        """
