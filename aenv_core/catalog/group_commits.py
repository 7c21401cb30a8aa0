"""Runs the queries that wait for one SQLite connection, several to a commit.

A node's workers take turns through a lock of ours. SQLite's own would have them sleep and poll, and
would let a query act on what it read before another worker's write.
"""

import sqlite3
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from aenv_core.catalog.database import DELETED_SECRETS
from aenv_core.host.shared import ChangeCount, locked
from aenv_core.model.worker import Worker

T = TypeVar("T")

# The first query of a group gets its answer only after the last.
_GROUP_SECONDS = 0.005


@dataclass(eq=False)
class Job(Generic[T]):
    query: Callable[[Connection], T]
    is_wanted: bool = True
    """A job whose caller has left is skipped, unless it has begun."""
    is_done: bool = False
    has_deleted_secrets: bool = False
    result: T | None = None
    error: Exception | None = None


class GroupCommits:
    """`add` is for any thread. The other methods block, and are for the connection's thread."""

    def __init__(self, connection: Connection, worker: Worker) -> None:
        self._connection = connection
        self._driver = cast(sqlite3.Connection, connection.connection.driver_connection)
        self._worker = worker
        self._waiting: deque[Job[Any]] = deque()
        self.deleted_secrets = ChangeCount(worker, "secrets")

    def add(self, query: Callable[[Connection], T]) -> Job[T]:
        self._waiting.append(job := Job(query))
        return job

    def finish(self, job: Job[T]) -> T:
        """Returns the job's result once it is committed, with the jobs before it."""
        while not job.is_done:
            with locked(self._worker, "catalog"):
                self._commit_some()
        if job.error:
            raise job.error
        return cast(T, job.result)

    def run_alone(self, query: Callable[[Connection], T]) -> T:
        """For a statement that must not be in a transaction."""
        with locked(self._worker, "catalog"), self._connection.begin():
            return query(self._connection)

    def _commit_some(self) -> None:
        group: list[Job[Any]] = []
        if len(self._waiting) > 1:
            try:
                self._commit_group(group)
            except (DBAPIError, sqlite3.Error):  # as on a full disk, where reads still work
                for job in group:
                    self._commit_one(job)
        if not group:
            self._commit_one(job := self._waiting.popleft())
            group.append(job)
        if any(job.has_deleted_secrets for job in group):
            self.deleted_secrets.add()
        for job in group:
            job.is_done = True

    def _commit_group(self, group: list[Job[Any]]) -> None:
        deadline = time.monotonic() + _GROUP_SECONDS
        with self._connection.begin():
            self._driver.execute("BEGIN")
            while self._waiting and (not group or time.monotonic() < deadline):
                group.append(job := self._waiting.popleft())
                self._driver.execute("SAVEPOINT job")
                try:
                    self._run(job)
                except DBAPIError:  # which may have undone the whole transaction
                    raise
                except Exception as error:
                    job.error = error
                    self._driver.execute("ROLLBACK TO job")
                self._driver.execute("RELEASE job")

    def _commit_one(self, job: Job[Any]) -> None:
        job.error = None
        try:
            with self._connection.begin():
                self._run(job)
        except Exception as error:
            job.error = error

    def _run(self, job: Job[Any]) -> None:
        if job.is_wanted:
            job.result = job.query(self._connection)
            job.has_deleted_secrets = self._connection.info.pop(DELETED_SECRETS, False)
