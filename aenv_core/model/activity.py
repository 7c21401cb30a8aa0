"""What a sandbox has used and done."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True)
class Sample:
    at: datetime
    cpus: int
    cpu_share: float
    """From 0 to 1, of all its CPUs, since the sample before."""
    memory_bytes: int
    """Without the cache."""
    cache_bytes: int
    memory_total_bytes: int
    disk_bytes: int
    disk_total_bytes: int


@dataclass(frozen=True, slots=True)
class Entry:
    """A line of a sandbox's log."""

    at: datetime
    """In whole milliseconds, and later than the entry before."""
    level: Literal["info", "warn"]
    message: str
    fields: Mapping[str, str]
    """`event` is a `LifecycleEvent.kind`, `command` or `exit`. The last two have a `pid`."""
