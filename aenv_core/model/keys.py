"""API keys. A key's name is the owner of all that is made with it."""

from dataclasses import dataclass
from datetime import datetime

ADMIN = "admin"
"""Whom the server's own key stands for. It has no limits, and only the settings change it."""


@dataclass(frozen=True)
class Limits:
    """None is no limit. The first three count only what runs."""

    sandboxes: int | None = None
    cpus: int | None = None
    memory_mb: int | None = None
    templates: int | None = None
    """Snapshots count too, and `base` does not."""


@dataclass(frozen=True)
class Use:
    """What counts against `Limits`."""

    sandboxes: int = 0
    cpus: int = 0
    memory_mb: int = 0
    templates: int = 0


@dataclass(frozen=True)
class ApiKey:
    name: str
    is_admin: bool
    limits: Limits
    use: Use
    created_at: datetime
    revoked_at: datetime | None = None
