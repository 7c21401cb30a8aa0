"""Every call of the Python client, written once. `Client` and `AsyncClient` both run these."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Protocol, TypedDict, Unpack

from aenv_client.errors import InvalidRequestError, NotFoundError
from aenv_client.results import (
    ChangedFile,
    EventPage,
    Fault,
    Phase,
    Prefetched,
    Recording,
    RecordPage,
    RunChange,
    RunCounts,
    SandboxInfo,
    SandboxRecord,
    SnapshotInfo,
    State,
    TaskCounts,
    Tier,
    VerdictKind,
)
from aenv_client.wire import (
    Json,
    Reply,
    checked_labels,
    checked_timeout,
    label_query,
    segment,
    time_query,
    with_query,
    without_none,
)

if TYPE_CHECKING:  # dataclasses are slow to import
    from aenv_client.verifier import Verifier

PAGE = 1000
"""The most items that the server gives in one reply."""

_RECORDS = "/aenv/v1/records"
_RECORDINGS = "/aenv/v1/recordings"
_ALL_TASKS = 2**31
_CHANGES_PAGE = 50_000
_PREFETCH_WAIT_SECONDS = 2


class HasSandboxId(Protocol):
    """Such as the SDK's `Sandbox` and `AsyncSandbox`, and this client's results."""

    @property
    def sandbox_id(self) -> str: ...


class HasSnapshotId(Protocol):
    """Such as what the SDK's `create_snapshot` returns."""

    @property
    def snapshot_id(self) -> str: ...


class RecordFilters(TypedDict, total=False):
    """A record must match all that is given. A time without a zone is local."""

    labels: Mapping[str, str] | None
    task: str | None
    fault: Fault | Sequence[Fault] | None
    """Any of these."""
    verdict: VerdictKind | Sequence[VerdictKind] | None
    """Any of these. `valid` leaves out the forfeited, so a trainer wants both."""
    problem: str | None
    ended_after: datetime | None
    ended_before: datetime | None


class PhaseOutcome(TypedDict, total=False):
    """How the phase before has ended. docs/rewards.md describes these."""

    timed_out: bool
    no_reward: str | None
    failure: str | None
    excused: Sequence[str]


class Calls(ABC):
    """A method awaits nothing but `_send`, so that `Client` can run it with no event loop.

    A call that only reads gives up after `read_seconds` of silence. One that changes a sandbox
    waits for as long as the change takes.
    """

    def __init__(self, read_seconds: float) -> None:
        self._read_seconds = read_seconds

    @abstractmethod
    async def _send(
        self, method: str, target: str, body: Json | None, seconds: float | None
    ) -> Reply: ...

    async def create_group(
        self,
        members: Sequence[Mapping[str, Any]],
        *,
        sandbox_timeout: float | None = None,
        labels: Mapping[str, str] | None = None,
        volume_files: Mapping[str, str] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> SandboxInfo:
        """Start a group. The first member is the main one, and has the group's id.

        `members` and `options`, such as `network`, have the API's own fields: see docs/groups.md.
        """
        if isinstance(members, str | Mapping) or not all(isinstance(m, Mapping) for m in members):
            raise InvalidRequestError(f"members must be a list of dicts, and not {members!r:.80}")
        named = {
            "members": list(map(dict, members)),
            "timeout": sandbox_timeout,
            "metadata": None if labels is None else checked_labels(labels),
            "volumeFiles": None if volume_files is None else dict(volume_files),
        }
        body = {**(options or {}), **without_none(named)}
        return SandboxInfo((await self._send("POST", "/aenv/v1/groups", body, None)).json)

    async def sandbox(self, sandbox: str | HasSandboxId) -> SandboxInfo:
        """Describe a running or paused sandbox, with the fields that the SDK does not show."""
        return SandboxInfo(await self._get(f"/sandboxes/{_id_in_path(sandbox)}"))

    async def sandboxes(
        self, *, labels: Mapping[str, str] | None = None, state: State | None = None
    ) -> list[SandboxInfo]:
        """List the running and paused sandboxes that have all these labels, the newest first."""
        query: Json = {"metadata": label_query(labels), "state": state, "limit": PAGE}
        return list(map(SandboxInfo, await self._pages("/v2/sandboxes", **query)))

    async def prefetch(
        self, names: Iterable[str], *, copies: int = 1, wait: bool = False
    ) -> list[Prefetched]:
        """Have images or templates fetched ahead, each to `copies` of the nodes that will run it.

        A name that fails raises nothing. With `wait`, none of the results is `pending`.
        """
        wanted = [] if isinstance(names, str) else list(names)
        if isinstance(names, str) or not all(isinstance(name, str) for name in wanted):
            raise InvalidRequestError(f"names must be a list of strings, and not {names!r:.80}")
        found: dict[str, Prefetched] = {}
        pending, seconds = list(dict.fromkeys(wanted)), 0
        while pending:
            for at in range(0, len(pending), PAGE):
                body = {"names": pending[at : at + PAGE], "copies": copies, "waitSeconds": seconds}
                reply = await self._send("POST", "/aenv/v1/templates/prefetch", body, None)
                found |= {each["name"]: Prefetched(each) for each in reply.json}
            pending = [name for name in pending if wait and found[name].status == "pending"]
            seconds = _PREFETCH_WAIT_SECONDS
        return [found[name] for name in wanted]

    async def snapshot(
        self,
        sandbox: str | HasSandboxId,
        name: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        retention_seconds: int | None = None,
        memory: bool = True,
    ) -> SnapshotInfo:
        """Take a snapshot that has `labels` on top of its sandbox's, and that may expire."""
        body = {
            "name": name,
            "metadata": None if labels is None else checked_labels(labels),
            "retentionSeconds": retention_seconds,
            "memory": memory,
        }
        path = f"/sandboxes/{_id_in_path(sandbox)}/snapshots"
        return SnapshotInfo((await self._send("POST", path, without_none(body), None)).json)

    async def snapshots(
        self, name: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> list[SnapshotInfo]:
        """List the snapshots of this name, under any tag, with these labels. The newest first."""
        query: Json = {"name": name, "metadata": label_query(labels), "limit": PAGE}
        return list(map(SnapshotInfo, await self._pages("/snapshots", **query)))

    async def delete_snapshots(self, labels: Mapping[str, str]) -> int:
        """Delete the snapshots that have all these labels, and return their number."""
        reply = await self._send("DELETE", "/snapshots", {"metadata": checked_labels(labels)}, None)
        return int(reply.json["deleted"])

    async def rollback(
        self, sandbox: str | HasSandboxId, snapshot: str | HasSnapshotId
    ) -> SandboxInfo:
        """Give a sandbox the disk and memory of a snapshot or template. It keeps its id."""
        body = {"snapshotID": snapshot if isinstance(snapshot, str) else snapshot.snapshot_id}
        path = f"/aenv/v1/sandboxes/{_id_in_path(sandbox)}/rollback"
        return SandboxInfo((await self._send("POST", path, body, None)).json)

    async def wait_for_tier(
        self,
        sandbox: str | HasSandboxId,
        tier: Tier,
        *,
        timeout: float | None = None,  # noqa: ASYNC109 - `Client` has no other way to give up
    ) -> SandboxInfo:
        """Take a paused sandbox to a tier now. ConflictError if it runs, or is resumed first."""
        path = f"/aenv/v1/sandboxes/{_id_in_path(sandbox)}/wait"
        if timeout is not None:
            checked_timeout(timeout)
        return SandboxInfo((await self._send("POST", path, {"tier": tier}, timeout)).json)

    async def set_paused_retention(self, sandbox: str | HasSandboxId, seconds: int | None) -> None:
        """Have a sandbox killed once it has been paused for that long. None lifts the limit."""
        path = f"/sandboxes/{_id_in_path(sandbox)}/paused-retention"
        await self._send("PUT", path, {"pausedRetentionSeconds": seconds}, None)

    async def set_phase(
        self,
        sandbox: str | HasSandboxId,
        phase: Phase,
        verifier: "Verifier | None" = None,
        **outcome: Unpack[PhaseOutcome],
    ) -> SandboxRecord:
        """Begin a phase of the sandbox's episode. A verifier first waits for its turn."""
        body = {"phase": phase, "verifier": verifier and verifier.as_json(), **outcome}
        path = f"/aenv/v1/sandboxes/{_id_in_path(sandbox)}/phase"
        return SandboxRecord((await self._send("POST", path, without_none(body), None)).json)

    async def changes(self, sandbox: str | HasSandboxId) -> list[ChangedFile]:
        """The files of a running sandbox that differ from its template's, by path."""
        path, found = f"/aenv/v1/sandboxes/{_id_in_path(sandbox)}/changes", list[Json]()
        while True:
            after = found[-1]["path"] if found else None
            page = await self._get(path, after=after, limit=_CHANGES_PAGE)
            found += page
            if len(page) < _CHANGES_PAGE:
                return list(map(ChangedFile, found))

    async def record(self, sandbox: str | HasSandboxId) -> SandboxRecord:
        """The record of a sandbox, alive or ended. `verdict` says whether its reward is valid."""
        sandbox_id = _id_in_path(sandbox)
        if sandbox_id == "summary":  # That path is another route's.
            raise NotFoundError("sandbox summary was not found", 404)
        return SandboxRecord(await self._get(f"{_RECORDS}/{sandbox_id}"))

    async def records(
        self, *, limit: int | None = None, **filters: Unpack[RecordFilters]
    ) -> list[SandboxRecord]:
        """The records of ended sandboxes, the last first: all that match, or `limit` of them."""
        page = PAGE if limit is None else min(limit, PAGE)
        found = await self._pages(_RECORDS, most=limit, limit=page, **_record_query(**filters))
        return list(map(SandboxRecord, found))

    async def record_page(
        self, token: str | None = None, *, limit: int = PAGE, **filters: Unpack[RecordFilters]
    ) -> RecordPage:
        """One page of `records`, for more than fit in memory. Its `next_token` leads on."""
        query = {"limit": limit, "nextToken": token, **_record_query(**filters)}
        reply = await self._send("GET", with_query(_RECORDS, query), None, self._read_seconds)
        return RecordPage({"records": reply.json, "nextToken": reply.next_token or None})

    async def summarize_run(self, **filters: Unpack[RecordFilters]) -> RunCounts:
        """The episodes by verdict, and their use: of all matching records, and of each task."""
        query = _record_query(**filters)
        return RunCounts(await self._get("/aenv/v1/runs/summary", limit=_ALL_TASKS, **query))

    async def summarize_records(self, **filters: Unpack[RecordFilters]) -> list[TaskCounts]:
        """Only the `tasks` of `summarize_run`. The worst come first."""
        query = _record_query(**filters)
        return list(
            map(TaskCounts, await self._get(f"{_RECORDS}/summary", limit=_ALL_TASKS, **query))
        )

    async def recordings(self) -> list[Recording]:
        """The recordings of downloads, by name."""
        return list(map(Recording, await self._get(_RECORDINGS)))

    async def recording(self, name: str) -> Recording:
        """Describe one recording."""
        return Recording(await self._get(f"{_RECORDINGS}/{segment(name)}"))

    async def delete_recording(self, name: str) -> None:
        """Delete a recording. `aenv recording` also exports and imports them."""
        await self._send("DELETE", f"{_RECORDINGS}/{segment(name)}", None, None)

    async def pause_run(self, labels: Mapping[str, str], *, memory: bool = True) -> list[RunChange]:
        """Pause the running sandboxes that have all these labels."""
        return await self._change_run("pause", labels, memory=memory)

    async def resume_run(
        self, labels: Mapping[str, str], *, sandbox_timeout: int | None = None
    ) -> list[RunChange]:
        """Resume the paused sandboxes with these labels, by default for their own timeouts."""
        return await self._change_run("resume", labels, timeout=sandbox_timeout)

    async def kill_run(self, labels: Mapping[str, str]) -> list[RunChange]:
        """Kill the sandboxes that have all these labels, running or paused."""
        return await self._change_run("kill", labels)

    async def events(self, after: str | None = None, *, limit: int = PAGE) -> EventPage:
        """The next events, oldest first. This does not wait for one.

        `after` is an event's id, a page's cursor, "0" for the oldest that is kept, or None for now.
        """
        return EventPage(await self._get("/aenv/v1/events", after=after, limit=limit))

    async def _change_run(
        self, action: str, labels: Mapping[str, str], **options: object
    ) -> list[RunChange]:
        body = {"metadata": checked_labels(labels), **without_none(options)}
        reply = await self._send("POST", f"/aenv/v1/runs/{action}", body, None)
        return list(map(RunChange, reply.json))

    async def _get(self, path: str, /, **query: object) -> Any:
        return (await self._send("GET", with_query(path, query), None, self._read_seconds)).json

    async def _pages(self, path: str, /, most: int | None = None, **query: Any) -> list[Json]:
        """The items of every page of a listing, or the first `most`."""
        items: list[Json] = []
        while True:
            reply = await self._send("GET", with_query(path, query), None, self._read_seconds)
            items += reply.json
            if not reply.next_token or (most and len(items) >= most):
                return items[:most]
            query["nextToken"] = reply.next_token


def _id_in_path(sandbox: str | HasSandboxId) -> str:
    return segment(sandbox if isinstance(sandbox, str) else sandbox.sandbox_id)


def _any_of(name: str, values: str | Sequence[str] | None) -> str | None:
    if values is not None and not values:
        raise InvalidRequestError(f"{name} is empty: name at least one, or leave it out")
    return values if isinstance(values, str | None) else ",".join(values)


def _record_query(
    labels: Mapping[str, str] | None = None,
    task: str | None = None,
    fault: Fault | Sequence[Fault] | None = None,
    problem: str | None = None,
    ended_after: datetime | None = None,
    ended_before: datetime | None = None,
    verdict: VerdictKind | Sequence[VerdictKind] | None = None,
) -> Json:
    return {
        "metadata": label_query(labels),
        "task": task,
        "fault": _any_of("fault", fault),
        "verdict": _any_of("verdict", verdict),
        "problem": problem,
        "endedAfter": time_query(ended_after),
        "endedBefore": time_query(ended_before),
    }
