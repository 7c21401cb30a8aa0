"""Sandboxes as callers see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

from aenv_core.model.machine import Resources


class SandboxState(StrEnum):
    RUNNING = "running"
    ENDED = "ended"


@dataclass(frozen=True)
class Egress:
    """What a sandbox may reach, within the operator's rules."""

    internet: bool = True


@dataclass(frozen=True)
class SandboxRequest:
    template: str
    """A template's id or name, optionally with `:tag` or `:build id`."""
    timeout_seconds: float
    labels: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    egress: Egress = Egress()
    cpus: int | None = None
    memory_mb: int | None = None


@dataclass(frozen=True)
class Sandbox:
    id: str
    owner: str
    node: str
    state: SandboxState
    template_id: str
    template_name: str
    build_id: str
    resources: Resources
    labels: Mapping[str, str]
    env: Mapping[str, str]
    egress: Egress
    access_token: str
    started_at: datetime
    expires_at: datetime


@dataclass(frozen=True)
class LifecycleEvent:
    sandbox: Sandbox
    at: datetime
    cause: str | None = None
    """Why the sandbox ended."""
