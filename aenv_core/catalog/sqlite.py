"""The catalog of a single node, in a file of its home."""

import asyncio
import os
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from sqlalchemy import URL, Connection, NullPool, create_engine
from sqlalchemy.exc import DBAPIError

from aenv_core.catalog.database import Catalog, migrate
from aenv_core.catalog.group_commits import GroupCommits
from aenv_core.durable import sync
from aenv_core.host.descriptors import closing_on_failure
from aenv_core.host.tasks import Tasks, to_completion, wait_at_most
from aenv_core.model.errors import AenvError, DiskFullError, SetupError
from aenv_core.model.worker import ALONE, Worker

A = TypeVar("A")
T = TypeVar("T")

CATALOG_FILE = "catalog.db"

# With the first two, a commit survives the server's death without waiting for the disk.
_PRAGMAS = ("journal_mode=WAL", "synchronous=NORMAL", "foreign_keys=ON", "secure_delete=ON")
_BUSY_MILLISECONDS = 5000
# Emptying the log waits for the disk, so it is not done at each kill.
_ERASE_SECONDS = 2
# About what the log grows to between two of SQLite's own checkpoints.
_LOG_BYTES = 4 << 20


def _connect(path: Path) -> Connection:
    url = URL.create("sqlite", database=str(path))
    connection = create_engine(url, poolclass=NullPool, hide_parameters=True).connect()
    with closing_on_failure(connection):
        for pragma in _PRAGMAS:
            connection.exec_driver_sql(f"PRAGMA {pragma}")
        # The driver begins no transaction for DDL, and half a migration cannot be repeated.
        connection.exec_driver_sql("BEGIN")
        migrate(connection, path)
        connection.commit()
        _rewrite_once(connection)
    return connection


def _rewrite_once(connection: Connection) -> None:
    """A file that was written without `secure_delete` has deleted rows in its free space."""
    # On a full disk it is left to the next start.
    with suppress(DBAPIError), connection.begin():
        if not connection.exec_driver_sql("PRAGMA user_version").scalar():
            connection.exec_driver_sql("VACUUM")
            connection.exec_driver_sql("PRAGMA user_version=1")


def _copy_log(path: Path) -> None:
    """Does most of the work of emptying the log, and holds up no writer."""
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def _empty_log(db: Connection, log: Path) -> bool:
    """False if a reader still needs the log. To wait for that reader would hold up all writes."""
    db.exec_driver_sql("PRAGMA busy_timeout=0")
    try:
        is_busy = db.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
    finally:
        db.exec_driver_sql(f"PRAGMA busy_timeout={_BUSY_MILLISECONDS}")
    # The log keeps its room, so that commits go on for a while if the disk fills.
    with suppress(OSError), log.open("r+b") as file:
        os.posix_fallocate(file.fileno(), 0, _LOG_BYTES)
    return not is_busy


class _SqliteCatalog(Catalog):
    def __init__(
        self, connection: Connection, thread: ThreadPoolExecutor, path: Path, worker: Worker
    ) -> None:
        self._path = path
        self._log = path.with_name(f"{path.name}-wal")
        self._thread = thread
        self._commits = GroupCommits(connection, worker)
        self._has_secrets_to_erase = asyncio.Event()

    async def keep_erasing(self) -> None:
        """A deleted row stays in the file and in its log until the log is copied and emptied."""
        erased, deletions = 0, self._commits.deleted_secrets
        while True:
            # A deletion of another worker's, or of a caller who has left, shows only in the count.
            await wait_at_most(self._has_secrets_to_erase, _ERASE_SECONDS)
            if self._has_secrets_to_erase.is_set() or deletions.read() != erased:
                self._has_secrets_to_erase.clear()
                erased = deletions.read()
                await self.erase()
                await asyncio.sleep(_ERASE_SECONDS)

    async def erase(self) -> None:
        with suppress(sqlite3.Error, AenvError):  # as on a full disk
            await to_completion(asyncio.to_thread(_copy_log, self._path))
            if await self._in_thread(self._commits.run_alone, partial(_empty_log, log=self._log)):
                return
        self._has_secrets_to_erase.set()

    async def _transact(self, query: Callable[[Connection], T]) -> T:
        job = self._commits.add(query)
        try:
            return await self._in_thread(self._commits.finish, job)
        finally:
            job.is_wanted = False
            if job.has_deleted_secrets:
                self._has_secrets_to_erase.set()

    async def _in_thread(self, work: Callable[[A], T], argument: A) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, argument)
        except (DBAPIError, sqlite3.Error) as error:
            cause = getattr(error, "orig", error)
            if getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFullError("the host's disk has no space left for the catalog") from error
            raise AenvError(f"the catalog failed: {cause}") from error

    async def sync(self) -> None:
        try:
            await asyncio.to_thread(sync, self._log)
        except OSError as error:
            raise AenvError(f"the catalog cannot be flushed: {error.strerror}") from error


@asynccontextmanager
async def open_catalog(
    path: Path, worker: Worker = ALONE, *, erases: bool = True
) -> AsyncIterator[Catalog]:
    """Only one connection erases secrets. One that only reads needs no `worker`, and no turns."""
    loop = asyncio.get_running_loop()
    with ThreadPoolExecutor(1, "aenv-catalog") as thread:
        try:
            connection = await loop.run_in_executor(thread, _connect, path)
        except DBAPIError as error:
            raise SetupError(
                f"cannot open {path} ({error.orig}): free some space, or restore it from a backup"
            ) from error
        try:
            catalog = _SqliteCatalog(connection, thread, path, worker)
            async with aclosing(Tasks()) as background:
                if erases:
                    await catalog.erase()  # what a crash, or a migration, has left in the log
                    background.spawn(catalog.keep_erasing())
                yield catalog
        finally:
            await loop.run_in_executor(thread, connection.close)
