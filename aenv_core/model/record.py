"""What is known of a sandbox's life. It outlives the sandbox."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

from aenv_core.model.activity import Entry
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import EventKind, Sandbox, StartedBy

MAX_PAGE = 1000
"""Of records or events."""

Fault = Literal["platform", "sandbox", "none"]


class Ending(StrEnum):
    KILLED = "killed"
    TIMEOUT = "timeout"
    RETENTION = "retention"
    """It was paused for too long."""
    ABANDONED = "abandoned"
    """Its caller never learnt of it."""
    OUT_OF_MEMORY = "out_of_memory"
    """At its own limit, with no process left to kill but its agent."""
    CRASHED = "crashed"
    """Its machine or its agent ended or fell silent."""
    HOST_DISK_FULL = "host_disk_full"
    STORAGE_ERROR = "storage_error"
    NODE_LOST = "node_lost"


class Problem(StrEnum):
    """The platform's come first."""

    NODE_LOST = "node_lost"
    CRASHED = "crashed"
    HOST_DISK_FULL = "host_disk_full"
    HOST_OUT_OF_MEMORY = "host_out_of_memory"
    STORAGE_ERROR = "storage_error"
    CALL_FAILED = "call_failed"
    DISPLACED = "displaced"
    SERVER_RESTARTED = "server_restarted"
    OUT_OF_MEMORY = "out_of_memory"
    DISK_FULL = "disk_full"
    BLOCKED_EGRESS = "blocked_egress"
    TIMEOUT = "timeout"

    @property
    def fault(self) -> Fault:
        """It is the sandbox's if that has met a limit or a rule that it was given."""
        own = self.OUT_OF_MEMORY, self.DISK_FULL, self.BLOCKED_EGRESS, self.TIMEOUT
        return "sandbox" if self in own else "platform"


@dataclass(frozen=True)
class Account:
    """Over all its machines. A fork's child starts its own."""

    start_seconds: float = 0
    """From the request until it ran, with any wait for room."""
    paused_seconds: float = 0
    cpu_seconds: float = 0
    peak_memory_bytes: int = 0
    """The highest sample, without the cache. After a kill at its limit, that limit."""
    peak_disk_bytes: int = 0
    oom_kills: int = 0
    """Of processes, at its own memory limit."""
    host_oom_kills: int = 0
    """Includes those in the snapshot that it started from."""
    disk_was_full: bool = False
    blocked: tuple[str, ...] = ()
    """Some of the names and addresses that it was kept from."""
    displacements: int = 0
    """Times that a drain or a stop of its node saved and restored it."""
    server_restarted: bool = False
    """A restart cut or refused one of its calls, or may have."""
    cut_commands: tuple[int, ...] = ()
    """The pids of those whose streams a restart cut, until a client reads them again."""
    failed_calls: Mapping[str, str] = field(default_factory=dict)
    """Why its last resume, renewal or rollback failed, unless its caller was the cause."""


@dataclass(frozen=True)
class Record:
    sandbox_id: str
    owner: str
    node: str
    task: str
    template_id: str
    template_name: str
    build_id: str
    labels: Mapping[str, str]
    resources: Resources
    started_at: datetime
    started_by: StartedBy
    account: Account
    storage_error: str | None = None
    ended_at: datetime | None = None
    """None while it lives, as are the next two."""
    ending: Ending | None = None
    cause: str | None = None
    log: tuple[Entry, ...] = ()
    """Its last lines."""

    @classmethod
    def of(cls, sandbox: Sandbox, account: Account) -> "Record":
        return cls(
            sandbox_id=sandbox.id,
            owner=sandbox.owner,
            node=sandbox.node,
            task=sandbox.task,
            template_id=sandbox.template_id,
            template_name=sandbox.template_name,
            build_id=sandbox.build_id,
            labels=sandbox.labels,
            resources=sandbox.resources,
            started_at=sandbox.started_at,
            started_by=sandbox.started_by,
            account=account,
            storage_error=sandbox.storage_error,
        )

    @property
    def problems(self) -> dict[Problem, str]:
        """With a line on each, the platform's first."""
        found = dict(self._findings())
        return {problem: found[problem] for problem in Problem if problem in found}

    def _findings(self) -> Iterator[tuple[Problem, str]]:
        account = self.account
        if self.storage_error:
            yield Problem.STORAGE_ERROR, f"a read failed: {self.storage_error}"
        if self.ending and self.ending.name in Problem.__members__:
            yield Problem[self.ending.name], self.cause or ""
        if count := account.host_oom_kills:
            yield Problem.HOST_OUT_OF_MEMORY, f"processes killed as the host ran short: {count}"
        if calls := account.failed_calls:
            lines = (f"its last {call} failed: {cause}" for call, cause in calls.items())
            yield Problem.CALL_FAILED, "; ".join(lines)
        if account.server_restarted:
            yield Problem.SERVER_RESTARTED, "a restart of its server cut a call, or may have"
        elif pids := ", ".join(map(str, account.cut_commands)):
            unread = f"nobody has read these processes since: {pids}"
            yield Problem.SERVER_RESTARTED, f"a restart of its server cut streams, and {unread}"
        if account.displacements:
            yield Problem.DISPLACED, "its node was drained or stopped, which cut its connections"
        if count := account.oom_kills:
            limit = self.resources.memory_mb
            yield Problem.OUT_OF_MEMORY, f"processes killed at its limit of {limit} MB: {count}"
        if account.disk_was_full:
            yield Problem.DISK_FULL, f"it filled its disk of {self.resources.disk_mb} MB"
        if account.blocked:
            yield Problem.BLOCKED_EGRESS, f"it was kept from {', '.join(account.blocked)}"

    @property
    def fault(self) -> Fault:
        """With `platform`, what the sandbox did says nothing of its agent."""
        return next((problem.fault for problem in self.problems), "none")


@dataclass(frozen=True)
class RecordQuery:
    """An ended sandbox must match all that is given."""

    labels: Mapping[str, str] = field(default_factory=dict)
    task: str | None = None
    faults: tuple[Fault, ...] = ()
    """Any of these."""
    problem: Problem | None = None
    ended_after: datetime | None = None
    ended_before: datetime | None = None


@dataclass(frozen=True)
class TaskSummary:
    task: str
    sandboxes: int
    faults: Mapping[Fault, int]
    problems: Mapping[Problem, int]


@dataclass(frozen=True)
class Event:
    kind: EventKind
    at: datetime
    sandbox_id: str
    owner: str
    node: str
    task: str
    labels: Mapping[str, str]
    ending: Ending | None = None
    """Only an `ended` has this and the next three."""
    cause: str | None = None
    fault: Fault | None = None
    problems: tuple[Problem, ...] = ()
    cursor: str = ""
    """Names it, and leads to the events after it."""

    def as_json(self) -> dict[str, object]:
        return {
            "id": self.cursor,
            "type": f"sandbox.{self.kind.replace(' ', '_')}",
            "timestamp": self.at.isoformat(),
            "sandboxID": self.sandbox_id,
            "key": self.owner,
            "node": self.node,
            "task": self.task,
            "metadata": dict(self.labels),
            "ending": self.ending,
            "cause": self.cause,
            "fault": self.fault,
            "problems": list(self.problems),
        }
