"""The methods of `Sandboxes` that only read the catalog. Nodes and gateways share them."""

from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import replace

from aenv_core.catalog import listed_columns, listing, tokens
from aenv_core.catalog.database import Catalog
from aenv_core.model.sandbox import Sandbox, SandboxFilter, SandboxPage

# Starts wait behind each transaction.
_SANDBOXES_AT_ONCE = 250
_TOKENS_AT_ONCE = 1000


class SandboxReads:
    def __init__(
        self, catalog: Catalog, unrecorded_ends: Callable[[], Collection[str]] = frozenset
    ) -> None:
        """`unrecorded_ends` gives the ids of the sandboxes that have ended and may have a row."""
        self._catalog = catalog
        self._unrecorded_ends = unrecorded_ends

    async def _fill_columns(self) -> None:
        while await self._catalog.run(listed_columns.fill_some):
            pass

    async def list(self, owner: str) -> Sequence[Sandbox]:
        return await self.search(owner, SandboxFilter(), SandboxPage())

    async def search(
        self, owner: str, wanted: SandboxFilter, page: SandboxPage
    ) -> Sequence[Sandbox]:
        await self._fill_columns()
        found: list[Sandbox] = []
        part = page
        while len(found) != page.limit:
            left = _SANDBOXES_AT_ONCE if page.limit is None else page.limit - len(found)
            part = replace(part, limit=min(left, _SANDBOXES_AT_ONCE))
            more = await self._catalog.run(
                listing.search, owner, wanted, part, self._unrecorded_ends()
            )
            found += more
            if len(more) != part.limit:
                break
            part = replace(part, after=(more[-1].started_at, more[-1].id), offset=0)
        return found

    async def count_matches(self, owner: str, wanted: SandboxFilter) -> int:
        await self._fill_columns()
        return await self._catalog.run(listing.count, owner, wanted, self._unrecorded_ends())

    async def access_token(self, sandbox_id: str) -> str | None:
        return await self._catalog.run(tokens.of_member, sandbox_id, self._unrecorded_ends())

    async def access_token_batches(self) -> AsyncIterator[Mapping[str, str]]:
        await self._fill_columns()
        last = None
        while True:
            batch, last = await self._catalog.run(
                tokens.newest, last, _TOKENS_AT_ONCE, self._unrecorded_ends()
            )
            yield batch
            if not last:
                return

    async def access_tokens(self) -> Mapping[str, str]:
        found: dict[str, str] = {}
        async for batch in self.access_token_batches():
            found |= batch
        return found
