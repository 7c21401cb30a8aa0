"""Keeps each blob as a row."""

import asyncio
import re
import sqlite3
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from aenv_core.model.errors import AenvError, DiskFullError, InvalidRequestError, NotFoundError

T = TypeVar("T")

_KEY = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)
_KEYS_PER_QUERY = 500
_LARGEST_BLOB = 2**30
_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
CREATE TABLE IF NOT EXISTS blobs (key TEXT PRIMARY KEY, data BLOB NOT NULL);
"""


class SqliteStore:
    _database: sqlite3.Connection | None = None

    def __init__(self) -> None:
        # SQLite blocks. One thread owns the connection, and ends what a cancelled caller began.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="sqlite-store")

    async def connect(self, path: Path, max_size_mb: int | None) -> None:
        def connect() -> None:
            self._database = sqlite3.connect(path, timeout=60, isolation_level=None)
            self._database.executescript(_SCHEMA)
            if max_size_mb:
                (page_size,) = self._database.execute("PRAGMA page_size").fetchone()
                self._database.execute(
                    f"PRAGMA max_page_count = {(max_size_mb << 20) // page_size}"
                )

        await self._run(connect)

    async def put(self, key: str, data: bytes) -> None:
        await self._query("INSERT OR IGNORE INTO blobs VALUES (?, ?)", _checked(key), data)

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        if offset < 0 or (length or 0) < 0:
            raise InvalidRequestError(f"a range of {key} cannot be negative")
        rows = await self._query(
            "SELECT substr(data, ?, ?) FROM blobs WHERE key = ?",
            min(offset, _LARGEST_BLOB) + 1,
            _LARGEST_BLOB if length is None else min(length, _LARGEST_BLOB),
            _checked(key),
        )
        if not rows:
            raise NotFoundError(f"the snapshot store has no blob {key}")
        return rows[0][0] or b""  # A part of an empty blob is NULL.

    async def exists(self, key: str) -> bool:
        return bool(await self._query("SELECT 1 FROM blobs WHERE key = ?", _checked(key)))

    async def delete(self, key: str) -> None:
        await self._query("DELETE FROM blobs WHERE key = ?", _checked(key))

    async def keys(self, prefix: str) -> AsyncIterator[str]:
        # Keys are printable ASCII, so these two bounds enclose just those with the prefix.
        first, end = prefix, prefix + "\x7f"
        page = "SELECT key FROM blobs WHERE key >= ? AND key < ? ORDER BY key LIMIT ?"
        while rows := await self._query(page, first, end, _KEYS_PER_QUERY):
            for (key,) in rows:
                yield key
            first = rows[-1][0] + " "

    async def aclose(self) -> None:
        try:
            await self._run(lambda: self._database.close() if self._database else None)
        finally:
            self._thread.shutdown(wait=False)

    async def _query(self, statement: str, *values: object) -> list[Any]:
        database = self._database
        assert database, "connect comes first"
        return await self._run(lambda: database.execute(statement, values).fetchall())

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
                raise DiskFullError("the snapshot store has no space left") from error
            raise AenvError(f"SQLite failed: {error}") from error


def _checked(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise InvalidRequestError(f"{key!r} is not a valid key for a blob")
    return key
