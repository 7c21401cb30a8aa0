"""What instructions come to once their variables are expanded.

An action's `repr` is its key in the step cache.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from aenv_core.templates.dockerfile.context import Selection
from aenv_core.templates.dockerfile.stages import Origin


@dataclass(frozen=True)
class Inline:
    """A heredoc as a file."""

    name: str
    content: str


@dataclass(frozen=True)
class Execute:
    argv: Sequence[str]
    env: Mapping[str, str]
    user: str
    workdir: str
    script: str | None
    """Is put at `argv[0]` first."""
    proxies: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class MakeFolders:
    paths: Sequence[str]
    user: str


@dataclass(frozen=True)
class Destination:
    path: str
    is_folder: bool
    """Whether it is written as one."""
    owner: str | None
    mode: int | None


@dataclass(frozen=True)
class CopyFiles:
    sources: Sequence[Selection | Inline]
    destination: Destination
    unpacks: bool


@dataclass(frozen=True)
class CopyFrom:
    sources: Sequence[str]
    destination: Destination
    origin: Origin = field(repr=False)
    """Its snapshot's id goes into the key."""


Action = Execute | MakeFolders | CopyFiles | CopyFrom


def is_pattern(source: str) -> bool:
    return bool(set(source) & set("*?["))
