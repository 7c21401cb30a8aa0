"""Sandboxes as the REST API shows them."""

from datetime import datetime
from typing import Annotated, Literal, NotRequired

from pydantic import WithJsonSchema
from typing_extensions import TypedDict

from aenv_core.model.group import address_of, split_member_id
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import Sandbox, StartedBy, Tier
from aenv_e2b_api.rest.network import network_view
from aenv_e2b_api.rest.routing import ApiCall

Time = Annotated[str, WithJsonSchema({"type": "string", "format": "date-time"})]

ENVD_VERSION = "0.6.13"
"""The SDKs decide by this which features they may use."""


def time_or_null(moment: datetime | None) -> Time | None:
    return moment.isoformat() if moment else None


class Size(TypedDict):
    cpuCount: int
    cpuLimit: NotRequired[float]
    memoryMB: int


def size(resources: Resources) -> Size:
    """E2B's clients take `cpuCount` for a whole number, so a fraction has a field of its own."""
    view: Size = {"cpuCount": resources.cores, "memoryMB": resources.memory_mb}
    if resources.cpus % 1:
        view["cpuLimit"] = resources.cpus
    return view


class GroupMember(Size):
    name: str
    sandboxID: str
    address: str
    alias: str
    diskSizeMB: int


class _Identity(Size):
    sandboxID: str
    templateID: str
    alias: str
    clientID: str
    envdVersion: str
    startedBy: StartedBy
    members: NotRequired[list[GroupMember]]


class Connection(_Identity):
    envdAccessToken: str
    trafficAccessToken: str | None
    domain: str


class MountedVolume(TypedDict):
    name: str
    path: str
    readOnly: bool


class SandboxSummary(_Identity):
    state: Literal["running", "paused"]
    pauseTier: Tier | None
    pauseProblem: str | None
    storageError: str | None
    startedAt: Time
    endAt: Time
    diskSizeMB: int
    metadata: dict[str, str]
    volumeMounts: list[MountedVolume]
    pausedRetentionSeconds: int | None
    expiresAt: Time | None
    pauseMode: NotRequired[Literal["full", "filesystem"]]


class SandboxLifecycle(TypedDict):
    onTimeout: Literal["kill", "pause"]
    autoResume: bool


class SandboxDetail(SandboxSummary, Connection):
    allowInternetAccess: bool
    network: dict[str, object]
    lifecycle: SandboxLifecycle


def _identity(sandbox: Sandbox) -> _Identity:
    view: _Identity = {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template_id,
        "alias": sandbox.template_name,
        "clientID": sandbox.node,
        "envdVersion": ENVD_VERSION,
        **size(sandbox.resources),  # type: ignore[typeddict-item]  # mypy wants `members` in it
        "startedBy": sandbox.started_by,
    }
    if sandbox.group and not split_member_id(sandbox.id)[1]:
        view["members"] = [
            _member(sandbox.member(index), layout.name, index)
            for index, layout in enumerate(sandbox.group.layouts)
        ]
    return view


def _member(member: Sandbox, name: str, index: int) -> GroupMember:
    return {
        "name": name,
        "sandboxID": member.id,
        "address": str(address_of(index)),
        "alias": member.template_name,
        **size(member.resources),
        "diskSizeMB": member.resources.disk_mb,
    }


def connection(sandbox: Sandbox, domain: str) -> Connection:
    return {
        **_identity(sandbox),
        "envdAccessToken": sandbox.access_token,
        "trafficAccessToken": None if sandbox.ingress.is_public else sandbox.traffic_token,
        "domain": domain,
    }


def summary(sandbox: Sandbox) -> SandboxSummary:
    pause, retention = sandbox.pause, sandbox.lifecycle.retention_seconds
    view: SandboxSummary = {
        **_identity(sandbox),  # type: ignore[typeddict-item]
        "state": "paused" if pause else "running",
        "pauseTier": pause.tier if pause else None,
        "pauseProblem": pause.problem if pause else None,
        "storageError": sandbox.storage_error,
        "startedAt": sandbox.started_at.isoformat(),
        "endAt": (pause.since if pause else sandbox.expires_at).isoformat(),
        "diskSizeMB": sandbox.resources.disk_mb,
        "metadata": dict(sandbox.labels),
        "volumeMounts": [
            {"name": each.name, "path": each.path, "readOnly": each.read_only}
            for each in sandbox.volumes
        ],
        "pausedRetentionSeconds": None if retention is None else round(retention),
        "expiresAt": time_or_null(pause.expires_at if pause else None),
    }
    if pause:
        view["pauseMode"] = "full" if pause.keeps_memory else "filesystem"
    return view


def detail(sandbox: Sandbox, call: ApiCall) -> SandboxDetail:
    return {
        **summary(sandbox),
        **connection(sandbox, call.domain),
        "allowInternetAccess": sandbox.egress.internet,
        "network": network_view(sandbox, call.secrets),
        "lifecycle": {
            "onTimeout": "kill" if sandbox.lifecycle.on_timeout == "kill" else "pause",
            "autoResume": sandbox.lifecycle.wakes_on_traffic,
        },
    }
