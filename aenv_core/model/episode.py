"""An episode's phases, and the files that it changed. docs/rewards.md describes both."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Literal

PHASE_LABEL = "aenv.phase"
"""With the value `setup`, a new sandbox begins in that phase."""
TRIAL_LABEL = "aenv.trial"
"""Sandboxes with the same value count as one episode."""
RESTARTS_LABEL = "aenv.follows-restarts"
"""With the value `true`, the client completes each call that a restart cuts, or reports it."""

MAX_SCRIPT_CHARACTERS = 256 << 10


class Phase(StrEnum):
    SETUP = "setup"
    AGENT = "agent"
    VERIFIER = "verifier"
    DONE = "done"


@dataclass(frozen=True)
class Verifier:
    """What the server must know of a verifier to defend it."""

    is_shared: bool = True
    """Whether the agent has worked in the verifier's own sandbox."""
    script: str = ""
    """The text of its shell scripts, which tells what it runs and downloads."""
    script_sha256: str | None = None
    """The digest of `/tests/test.sh`, for a verifier that follows Harbor's conventions."""
    user: str | None = None
    workdir: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PhaseChange:
    """Begins `phase`, unless the sandbox is in it. The last four fields say how the last ended."""

    phase: Phase
    verifier: Verifier = Verifier()
    timed_out: bool = False
    """The client ended the phase at its time limit."""
    no_reward: str | None = None
    """Why the verifier gave no reward, if the client saw no fault of the platform."""
    failure: str | None = None
    """A fault of the platform that the client saw, which makes the reward invalid."""
    excused: tuple[str, ...] = ()
    """What to drop, since the task needs it: paths of evidence, or `download_forbidden`."""


@dataclass(frozen=True)
class PhaseSpan:
    """One stay in a phase. It lasts until the next, or until the sandbox ends."""

    phase: Phase
    began_at: datetime
    cpu_wait_seconds: float = 0
    """The account's total when the phase began."""
    queued_seconds: float = 0
    """How long a verifier had waited for its turn by then."""
    held_up_seconds: float = 0
    """How long it has had no server or, as a verifier, has stood still."""


ChangeType = Literal["added", "modified", "deleted", "touched", "entered"]
"""`touched` has a new owner or mode. `entered` is a folder that only holds other changes."""


@dataclass(slots=True)
class Change:
    """A path that differs from the sandbox's template. Not frozen, which would be slow to make."""

    path: str
    type: ChangeType
    mode: int
    """`st_mode`, with the type bits."""
    size: int
    changed_ns: int
    """The kernel's time of the last change, which no program can set."""
    came_with_folder: bool = False
    """Its folder was moved here at that time. The file's own time is older."""


@dataclass(frozen=True)
class Original:
    """A file as the template has it."""

    size: int
    content: bytes
    """At most the first MiB."""


@dataclass(frozen=True)
class ExaminedFile:
    """What a path in a guest leads to."""

    real_path: str
    mode: int
    size: int
    changed_ns: int
    """The last change of the file, or of a symlink on the way to it."""
    has_words: bool
    """Whether the file holds the words that were searched for."""
    content: bytes
    """As much of the file's start as was asked for."""

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")
