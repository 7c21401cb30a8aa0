"""Processes and files inside a sandbox."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal


@dataclass(frozen=True)
class TerminalSize:
    columns: int
    rows: int


@dataclass(frozen=True)
class Command:
    """`user`, `cwd` and `env` go on top of the template's and the sandbox's own."""

    argv: Sequence[str]
    """A first word of `/bin/bash` falls back to `/bin/sh` in an image without bash."""
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | None = None
    user: str | None = None
    stdin: bool = False
    terminal: TerminalSize | None = None
    timeout_seconds: float | None = None
    """After this the process is killed. Its children are not."""
    note: str = ""
    """Kept with the process and listed with it, also after a restart of the server."""


@dataclass(frozen=True)
class ProcessInfo:
    pid: int
    note: str


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr", "terminal"]
    data: bytes


@dataclass(frozen=True)
class Exit:
    code: int | None
    """None if a signal ended the process."""
    signal: int | None = None
    timed_out: bool = False
    out_of_memory: Literal["sandbox", "host"] | None = None
    """Whose memory had run out, if the kernel killed the process or its child for that."""


@dataclass(frozen=True)
class FileInfo:
    """A symlink has its target's mode, or its own if the target is missing."""

    path: str
    mode: int
    """`st_mode`, with the type bits."""
    size: int
    owner: str
    group: str
    modified_ns: int
    symlink_target: str | None
    xattrs: Mapping[str, bytes]
    """Those in the `user.` namespace, by full name."""


@dataclass(frozen=True)
class TreeEntry:
    """In a stream of these, a folder comes before its contents, and a file before its bytes."""

    name: str
    """Relative to the tree's top, whose own is empty."""
    mode: int
    """`st_mode`, with the type bits."""
    modified: int
    """In Unix seconds."""
    size: int
    """In what is read, only an estimate, and the top's is that of all files."""
    target: str
    """What a symlink holds."""


class ChangeKind(Enum):
    CREATE = 1
    WRITE = 2
    REMOVE = 3
    RENAME = 4
    CHMOD = 5


@dataclass(frozen=True)
class FileChange:
    kind: ChangeKind
    name: str
    """Relative to the watched folder."""
    info: FileInfo | None
    """None if the file is gone."""
