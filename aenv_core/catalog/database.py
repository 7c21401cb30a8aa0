"""The catalog's connection. Queries are plain functions, each run as one transaction."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from aenv_core.durable import sync
from aenv_core.model.errors import AenvError, DiskFullError, SetupError

P = ParamSpec("P")
T = TypeVar("T")


def migrate(connection: Connection) -> None:
    config = Config(attributes={"connection": connection})
    location = str(Path(__file__).parent / "migrations")
    config.set_main_option("script_location", location.replace("%", "%%"))
    command.upgrade(config, "head")


def _connect(path: Path) -> Connection:
    url = URL.create("sqlite", database=str(path))
    connection = create_engine(url, poolclass=NullPool, hide_parameters=True).connect()
    try:
        # A commit then survives the server's death without waiting for the disk.
        for pragma in ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON"):
            connection.exec_driver_sql(f"PRAGMA {pragma}")
        # The driver begins no transaction for DDL, and half a migration cannot be repeated.
        connection.exec_driver_sql("BEGIN")
        migrate(connection)
        connection.commit()
    except BaseException:
        connection.close()
        raise
    return connection


class Catalog:
    """One thread owns the connection, so transactions run in the order of their calls."""

    def __init__(self, connection: Connection, thread: ThreadPoolExecutor, path: Path) -> None:
        self._log = path.with_name(f"{path.name}-wal")
        self._connection = connection
        self._thread = thread

    async def run(
        self, query: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        def transact() -> T:
            with self._connection.begin():
                return query(self._connection, *args, **kwargs)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transact)
        except DBAPIError as error:
            if getattr(error.orig, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFullError("the host's disk has no space left for the catalog") from error
            raise AenvError(f"the catalog failed: {error.orig}") from error

    async def sync(self) -> None:
        """Make all commits so far survive a power cut."""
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
        except CommandError as error:
            raise SetupError(f"a newer aenv wrote {path} ({error}): upgrade aenv") from error
        except DBAPIError as error:
            raise SetupError(
                f"cannot open {path} ({error.orig}): free some space, or restore it from a backup"
            ) from error
        try:
            yield Catalog(connection, thread, path)
        finally:
            await loop.run_in_executor(thread, connection.close)
