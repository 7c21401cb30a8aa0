"""What the clients return: typed views of the server's JSON. docs/client.md lists the fields."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from aenv_client.wire import Json

T = TypeVar("T")

Fault = Literal["platform", "sandbox", "none"]
VerdictKind = Literal["valid", "invalid", "forfeited"]
State = Literal["running", "paused"]
Phase = Literal["setup", "agent", "verifier", "done"]
Tier = Literal["frozen", "local", "store"]


class View:
    """Gives typed names to the fields of one JSON object.

    `json` is the object as the server sent it, so it also has the fields that a newer server adds.
    """

    def __init__(self, json: Json) -> None:
        self.json = json

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.json == other.json

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.json!r})"


class _Field(Generic[T]):
    """An attribute of a `View`. Unlike pydantic or a dataclass, it costs no time at import."""

    def __init__(self, key: str, convert: Callable[[Any], T] = lambda value: value) -> None:
        self._key = key
        self._convert = convert

    def __get__(self, view: View, _owner: type | None = None) -> T:
        if view is None:  # As help() asks the class.
            return self
        return self._convert(view.json.get(self._key))


def _time_or_none(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _list_of(kind: Callable[[Json], T]) -> Callable[[list[Json] | None], list[T]]:
    return lambda items: [kind(item) for item in items or ()]


class _MachineView(View):
    sandbox_id = _Field[str]("sandboxID")
    template_name = _Field[str]("alias")
    memory_mb = _Field[int]("memoryMB")
    disk_mb = _Field[int]("diskSizeMB")

    @property
    def cpus(self) -> float:
        """The CPU time that it may use in a second. A whole number is an `int`."""
        cpus: float = self.json.get("cpuLimit") or self.json["cpuCount"]
        return cpus


class _UseView(View):
    cpu_seconds = _Field[float]("cpuSeconds")
    cpu_wait_seconds = _Field[float]("cpuWaitSeconds")
    peak_memory_bytes = _Field[int]("peakMemoryBytes")
    peak_disk_bytes = _Field[int]("peakDiskBytes")
    oom_kills = _Field[int]("oomKills")


class MemberInfo(_MachineView):
    """One member of a group that is running or paused."""

    name = _Field[str]("name")
    address = _Field[str]("address")


class MemberRecord(_MachineView, _UseView):
    """What one member of a group used."""

    name = _Field[str]("name")


class _SandboxView(_MachineView):
    template_id = _Field[str]("templateID")
    labels = _Field[dict[str, str]]("metadata")
    started_at = _Field("startedAt", datetime.fromisoformat)
    started_by = _Field[str]("startedBy")


class SandboxInfo(_SandboxView):
    """A sandbox that is running or paused."""

    state = _Field[State]("state")
    pause_tier = _Field[Tier | None]("pauseTier")
    pause_problem = _Field[str | None]("pauseProblem")
    storage_error = _Field[str | None]("storageError")
    paused_retention_seconds = _Field[int | None]("pausedRetentionSeconds")
    members = _Field("members", _list_of(MemberInfo))
    """A group's members, the main one first. Empty for any other sandbox, and for a sidecar."""


class RecordProblem(View):
    """One thing that went wrong in a sandbox's life."""

    kind = _Field[str]("kind")
    fault = _Field[Fault]("fault")
    message = _Field[str]("message")
    time = _Field("at", _time_or_none)
    phase = _Field[Phase]("phase")
    pid = _Field[int | None]("process", lambda process: process and process["pid"])
    command = _Field[str | None]("process", lambda process: process and process["command"])
    path = _Field[str | None]("path")
    """The file that is the evidence, for the kind `tampered`."""
    is_flagrant = _Field("flagrant", bool)


class Verdict(View):
    """Whether an episode's reward can be trained on."""

    is_valid = _Field[bool]("valid")
    is_forfeited = _Field[bool]("forfeited")
    """If so, the reward is 0, whatever the verifier said or failed to say."""
    causes = _Field[list[str]]("causes")
    reason = _Field[str]("reason")

    @property
    def kind(self) -> VerdictKind:
        """What the filter `verdict` goes by."""
        return "forfeited" if self.is_forfeited else "valid" if self.is_valid else "invalid"


class PhaseStart(View):
    phase = _Field[Phase]("phase")
    began_at = _Field("beganAt", datetime.fromisoformat)
    queued_seconds = _Field[float]("queuedSeconds")


class ChangedFile(View):
    """A path that differs from its sandbox's template."""

    path = _Field[str]("path")
    change = _Field[Literal["added", "modified", "deleted", "touched"]]("change")
    type = _Field[Literal["file", "folder", "symlink", "other"]]("type")
    mode = _Field[int]("mode")
    size = _Field[int]("size")
    changed_at = _Field("changedAt", datetime.fromisoformat)


class LogLine(View):
    time = _Field("timestamp", datetime.fromisoformat)
    level = _Field[str]("level")
    message = _Field[str]("message")


class HostTraffic(View):
    host = _Field[str]("host")
    connections = _Field[int]("connections")
    uncached_connections = _Field[int]("uncachedConnections")
    requests = _Field[int]("requests")
    cached = _Field[int]("cached")
    replayed = _Field[int]("replayed")
    failures = _Field[int]("failures")
    sent_bytes = _Field[int]("sentBytes")
    received_bytes = _Field[int]("receivedBytes")


class EgressFailure(View):
    target = _Field[str]("target")
    cause = _Field[str]("cause")
    message = _Field[str]("message")
    is_recovered = _Field[bool]("recovered")


class EgressLog(View):
    """What a sandbox exchanged with the outside in one phase."""

    phase = _Field[Phase]("phase")
    hosts = _Field("hosts", _list_of(HostTraffic))
    packages = _Field[list[str]]("packages")
    unrecorded = _Field[list[str]]("unrecorded")
    failures = _Field("failures", _list_of(EgressFailure))


class Recording(View):
    name = _Field[str]("name")
    task = _Field[str]("task")
    created_at = _Field("createdAt", datetime.fromisoformat)
    requests = _Field[int]("requests")
    size_bytes = _Field[int]("sizeBytes")


class SandboxRecord(_SandboxView, _UseView):
    """A sandbox's history. `ended_at`, `ending` and `cause` are None until it ends."""

    node = _Field[str]("node")
    task = _Field[str]("task")
    build_id = _Field[str]("buildID")
    ended_at = _Field("endedAt", _time_or_none)
    ending = _Field[str | None]("ending")
    cause = _Field[str | None]("cause")
    fault = _Field[Fault]("fault")
    problems = _Field("problems", _list_of(RecordProblem))
    verdict = _Field("verdict", Verdict)
    phases = _Field("phases", _list_of(PhaseStart))
    parent_id = _Field[str | None]("parentID")
    start_seconds = _Field[float]("startSeconds")
    paused_seconds = _Field[float]("pausedSeconds")
    blocked_egress = _Field[list[str]]("blockedEgress")
    egress = _Field("egress", _list_of(EgressLog))
    members = _Field("members", _list_of(MemberRecord))
    """A group's members, or else empty. The record's own figures are the main member's."""
    log = _Field("log", _list_of(LogLine))
    """Empty in a listing."""


class RecordPage(View):
    records = _Field("records", _list_of(SandboxRecord))
    next_token = _Field[str | None]("nextToken")
    """None on the last page."""


class Counts(View):
    """Ended sandboxes by fault and problem, their episodes by verdict, and what they used."""

    sandboxes = _Field[int]("sandboxes")
    faults = _Field[dict[Fault, int]]("faults")
    problems = _Field[dict[str, int]]("problems")
    episodes = _Field[int]("episodes")
    invalid = _Field[int]("invalid")
    invalid_causes = _Field[dict[str, int]]("invalidCauses")
    forfeited = _Field[int]("forfeited")
    """Includes the tampered episodes."""
    forfeited_causes = _Field[dict[str, int]]("forfeitedCauses")
    tampered = _Field[int]("tampered")
    tampered_paths = _Field[dict[str, int]]("tamperedPaths")
    cpu_seconds = _Field[float]("cpuSeconds")
    cpu_wait_seconds = _Field[float]("cpuWaitSeconds")
    wall_seconds = _Field[float]("wallSeconds")
    memory_byte_seconds = _Field[int]("memoryByteSeconds")
    """Each sandbox's peak memory times its wall time."""
    peak_memory_bytes = _Field[int]("peakMemoryBytes")
    """The highest peak of one sandbox."""


class TaskCounts(Counts):
    task = _Field[str]("task")


class RunCounts(Counts):
    """The figures of all tasks together."""

    tasks = _Field("tasks", _list_of(TaskCounts))
    """The worst come first."""


class RunChange(View):
    """What became of one sandbox when its run was paused, resumed or killed."""

    sandbox_id = _Field[str]("sandboxID")
    error = _Field[str | None]("error", lambda error: error and error["message"])
    """None if the change was made."""


class SnapshotInfo(View):
    snapshot_id = _Field[str]("snapshotID")
    names = _Field[list[str]]("names")
    sandbox_id = _Field[str]("sandboxID")
    labels = _Field[dict[str, str]]("metadata")
    created_at = _Field("createdAt", datetime.fromisoformat)
    expires_at = _Field("expiresAt", _time_or_none)


class Prefetched(View):
    """How far one template or image of a batch has been fetched."""

    name = _Field[str]("name")
    status = _Field[Literal["pending", "ready", "failed"]]("status")
    nodes = _Field[list[str]]("nodes")
    problem = _Field[str | None]("problem")


class SandboxEvent(View):
    """A sandbox's change of state. Only `sandbox.ended` has an ending, a fault and a verdict."""

    id = _Field[str]("id")
    type = _Field[str]("type")
    time = _Field("timestamp", datetime.fromisoformat)
    sandbox_id = _Field[str]("sandboxID")
    node = _Field[str]("node")
    task = _Field[str]("task")
    labels = _Field[dict[str, str]]("metadata")
    ending = _Field[str | None]("ending")
    cause = _Field[str | None]("cause")
    fault = _Field[Fault | None]("fault")
    problems = _Field[list[str]]("problems")
    verdict = _Field[Verdict | None]("verdict", lambda verdict: verdict and Verdict(verdict))


class EventPage(View):
    events = _Field("events", _list_of(SandboxEvent))
    cursor = _Field[str]("cursor")
    """The `after` that leads to the next events."""
