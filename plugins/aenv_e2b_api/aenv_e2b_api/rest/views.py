"""Sandboxes and snapshots as the REST API shows them."""

from aenv_core.model.sandbox import Sandbox
from aenv_core.model.template import Build
from aenv_e2b_api.rest.network import network_view

View = dict[str, object]

ENVD_VERSION = "0.6.13"
"""The SDKs decide by this which features they may use."""


def _identity(sandbox: Sandbox) -> View:
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template_id,
        "alias": sandbox.template_name,
        "clientID": sandbox.node,
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.resources.cpus,
        "memoryMB": sandbox.resources.memory_mb,
        "startedBy": sandbox.started_by,
    }


def connection(sandbox: Sandbox, domain: str) -> View:
    return _identity(sandbox) | {
        "envdAccessToken": sandbox.access_token,
        "trafficAccessToken": None if sandbox.ingress.is_public else sandbox.traffic_token,
        "domain": domain,
    }


def summary(sandbox: Sandbox) -> View:
    pause = sandbox.pause
    return _identity(sandbox) | {
        "state": "paused" if pause else "running",
        "pauseTier": pause.tier if pause else None,
        "pauseProblem": pause.problem if pause else None,
        "startedAt": sandbox.started_at.isoformat(),
        "endAt": (pause.since if pause else sandbox.expires_at).isoformat(),
        "diskSizeMB": sandbox.resources.disk_mb,
        "metadata": dict(sandbox.labels),
        "volumeMounts": [],
        # A paused sandbox is kept until it is killed. The Python SDK requires the keys.
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def detail(sandbox: Sandbox, domain: str) -> View:
    return {
        **summary(sandbox),
        **connection(sandbox, domain),
        "allowInternetAccess": sandbox.egress.internet,
        "network": network_view(sandbox),
        "lifecycle": {
            "onTimeout": "kill" if sandbox.lifecycle.on_timeout == "kill" else "pause",
            "autoResume": sandbox.lifecycle.wakes_on_traffic,
        },
    }


def snapshot(build: Build) -> View:
    reference = f"{build.template.name}:{build.tags[0]}"
    is_named = build.template.name != build.template.id
    return {"snapshotID": reference, "names": [reference] if is_named else []}
