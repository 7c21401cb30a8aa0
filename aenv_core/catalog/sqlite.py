"""The catalog of a single node, in a file of its home."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from aenv_core.catalog.database import Catalog, migrate
from aenv_core.durable import sync
from aenv_core.model.errors import AenvError, DiskFullError, SetupError

T = TypeVar("T")

CATALOG_FILE = "catalog.db"


def _connect(path: Path) -> Connection:
    url = URL.create("sqlite", database=str(path))
    connection = create_engine(url, poolclass=NullPool, hide_parameters=True).connect()
    try:
        # A commit then survives the server's death without waiting for the disk.
        for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON"):
            connection.exec_driver_sql(f"PRAGMA {pragma}")
        # The driver begins no transaction for DDL, and half a migration cannot be repeated.
        connection.exec_driver_sql("BEGIN")
        migrate(connection, path)
        connection.commit()
    except BaseException:
        connection.close()
        raise
    return connection


class _SqliteCatalog(Catalog):
    def __init__(self, connection: Connection, thread: ThreadPoolExecutor, path: Path) -> None:
        self._log = path.with_name(f"{path.name}-wal")
        self._connection = connection
        self._thread = thread

    async def _transact(self, query: Callable[[Connection], T]) -> T:
        def transact() -> T:
            with self._connection.begin():
                return query(self._connection)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transact)
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFullError("the host's disk has no space left for the catalog") from error
            raise AenvError(f"the catalog failed: {error.orig}") from error

    async def sync(self) -> None:
        try:
            await asyncio.to_thread(sync, self._log)
        except OSError as error:
            raise AenvError(f"the catalog cannot be flushed: {error.strerror}") from error


@asynccontextmanager
async def open_catalog(path: Path) -> AsyncIterator[Catalog]:
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(1, "aenv-catalog") as thread:
        try:
            connection = await loop.run_in_executor(thread, _connect, path)
        except DBAPIError as error:
            raise SetupError(
                f"cannot open {path} ({error.orig}): free some space, or restore it from a backup"
            ) from error
        try:
            yield _SqliteCatalog(connection, thread, path)
        finally:
            await loop.run_in_executor(thread, connection.close)
