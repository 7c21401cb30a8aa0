"""This node's access to its sandboxes' rows in the catalog, and to their final records."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from itertools import repeat
from typing import Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection

from aenv_core.catalog import quotas, records
from aenv_core.catalog import sandboxes as queries
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.sandbox_reads import SandboxReads
from aenv_core.catalog.sandboxes import SandboxRow, UsageTotals
from aenv_core.host.retries import retry
from aenv_core.host.tasks import Tasks
from aenv_core.machines.node_load import Load
from aenv_core.model.errors import (
    AenvError,
    InvalidRequestError,
    SandboxNotFoundError,
    UnavailableError,
)
from aenv_core.model.keys import ADMIN
from aenv_core.model.machine import Resources
from aenv_core.model.record import Record
from aenv_core.model.sandbox import Sandbox
from aenv_core.sandboxes.lease import Lease
from aenv_core.sandboxes.states import State

P = ParamSpec("P")
T = TypeVar("T")

_RETRY_SECONDS = 10

logger = logging.getLogger(__name__)


def row_of(record: Sandbox, state: State, epoch: int, totals: UsageTotals) -> SandboxRow:
    if not (instance := state.instance):
        return SandboxRow(record, state.snapshot.id, None, None, None, epoch, totals)
    main, *sidecars = ((member.id, member.slot.index) for member in instance.members)
    return SandboxRow(record, state.snapshot.id, *main, instance.origin_id, epoch, totals, sidecars)


def needs_more_quota(earlier: Sandbox, later: Sandbox) -> bool:
    """Whether the change would use more of the limits of the sandbox's key."""
    if later.pause:
        return False
    old, new = Load.of_all(earlier.sizes), Load.of_all(later.sizes)
    was_counted = not earlier.pause or earlier.is_displaced
    return not was_counted or new.cpus > old.cpus or new.promised_mb > old.promised_mb


class SandboxRows:
    def __init__(self, catalog: Catalog, lease: Lease) -> None:
        self._catalog = catalog
        self._retries = Tasks()
        self.lease = lease
        self.sync = catalog.sync
        self.final_records: dict[str, asyncio.Task[Record]] = {}
        """The records of ended sandboxes, by id, until the catalog has them."""
        self._being_removed: set[str] = set()
        """The ids that `record_end` has yet to remove, also of starts that were given up."""
        self.reads = SandboxReads(catalog, self.unrecorded_ends)

    def unrecorded_ends(self) -> set[str]:
        return self.final_records.keys() | self._being_removed

    async def run(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a query that may change this node's rows. The lease learns if its fate is unknown."""
        try:
            return await self._catalog.run(query, *args, **kwargs)
        except UnavailableError:
            self.lease.note_uncertain_write()
            raise

    async def require_quota(
        self, owner: str, sizes: Sequence[Resources], replacing: str = ""
    ) -> None:
        """Raises QuotaError early, to spare the start of a machine whose row would be refused."""
        if owner != ADMIN:
            await self._catalog.run(quotas.require_room, owner, sizes, replacing)

    async def record_end(
        self, record: Record, remove: Callable[[Record], Awaitable[object]] | None = None
    ) -> None:
        """Replace the row by the final record. Never raises: a kill must work on a full disk.

        If the server stops before a retry succeeds, the next one removes the row, whose machine
        has gone. `remove` takes the place of the plain query.
        """

        async def replace_row() -> None:
            await (remove(record) if remove else self.run(queries.remove, record))
            self.final_records.pop(record.sandbox_id, None)
            self._being_removed.discard(record.sandbox_id)

        async def keep_trying() -> None:
            await asyncio.sleep(_RETRY_SECONDS)
            await retry(replace_row, repeat(_RETRY_SECONDS), lambda e: isinstance(e, AenvError))

        self._being_removed.add(record.sandbox_id)
        try:
            await replace_row()
        except AenvError as error:
            logger.warning("Cannot record the end of sandbox %s: %s", record.sandbox_id, error)
            self._retries.spawn(keep_trying())

    async def final_record(self, sandbox_id: str, owner: str) -> Record:
        record = None
        if pending := self.final_records.get(sandbox_id):
            record = await asyncio.shield(pending)
        with suppress(InvalidRequestError):  # the id is one that the database cannot hold
            record = record or await self._catalog.run(records.find, sandbox_id, owner)
        if not record or record.owner != owner:
            raise SandboxNotFoundError(sandbox_id)
        return record

    async def aclose(self) -> None:
        await self._retries.aclose()
