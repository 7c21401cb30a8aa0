"""The store's settings, and how it is opened."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from pydantic import BaseModel, PositiveInt

from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import AenvError, SetupError
from aenv_sqlite_store.store import SqliteStore


class SqliteSettings(BaseModel):
    path: Path | None = None
    max_size_mb: PositiveInt | None = None


@asynccontextmanager
async def open_store(settings: SqliteSettings, host: Host) -> AsyncIterator[SnapshotStore]:
    path = settings.path or host.home / "store.db"
    async with aclosing(SqliteStore()) as store:
        try:
            await store.connect(path, settings.max_size_mb)
        except AenvError as error:
            raise SetupError(f"cannot use {path}: {error}; check plugins.sqlite.path") from error
        yield store


PROVIDER = Provider(api_version=1, settings=SqliteSettings, open=open_store)
