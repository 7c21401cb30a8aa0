"""Sandboxes as the REST API shows them."""

from aenv_core.model.sandbox import Sandbox

ENVD_VERSION = "0.6.13"
"""The SDKs decide by this which features they may use."""


def _identity(sandbox: Sandbox) -> dict[str, object]:
    return {
        "sandboxID": sandbox.id,
        "templateID": sandbox.template_id,
        "alias": sandbox.template_name,
        "clientID": sandbox.node,
        "envdVersion": ENVD_VERSION,
        "cpuCount": sandbox.resources.cpus,
        "memoryMB": sandbox.resources.memory_mb,
    }


def connection(sandbox: Sandbox, domain: str) -> dict[str, object]:
    return _identity(sandbox) | {"envdAccessToken": sandbox.access_token, "domain": domain}


def summary(sandbox: Sandbox) -> dict[str, object]:
    return _identity(sandbox) | {
        "state": "running",
        "startedAt": sandbox.started_at.isoformat(),
        "endAt": sandbox.expires_at.isoformat(),
        "diskSizeMB": sandbox.resources.disk_mb,
        "metadata": dict(sandbox.labels),
        "volumeMounts": [],
        # Both concern paused sandboxes, but the Python SDK requires the keys.
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def detail(sandbox: Sandbox, domain: str) -> dict[str, object]:
    return {
        **summary(sandbox),
        **connection(sandbox, domain),
        "allowInternetAccess": sandbox.egress.internet,
        "lifecycle": {"onTimeout": "kill", "autoResume": False},
    }
