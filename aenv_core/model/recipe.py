"""The recipes that builds follow."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Run:
    command: str
    user: str | None = None


@dataclass(frozen=True)
class Copy:
    """Copy `source`, a path or glob within the uploaded tar, as Docker's COPY does."""

    upload: str
    source: str
    destination: str
    owner: str | None = None
    mode: int | None = None


@dataclass(frozen=True)
class SetEnv:
    """Values may refer to earlier variables, as `$NAME` or `${NAME}`."""

    variables: Sequence[tuple[str, str]]


@dataclass(frozen=True)
class SetWorkdir:
    path: str


@dataclass(frozen=True)
class SetUser:
    user: str


Step = Run | Copy | SetEnv | SetWorkdir | SetUser


@dataclass(frozen=True)
class RegistryLogin:
    username: str
    password: str = field(repr=False)


@dataclass(frozen=True)
class FromImage:
    reference: str
    login: RegistryLogin | None = None


@dataclass(frozen=True)
class FromTemplate:
    reference: str


@dataclass(frozen=True)
class Recipe:
    base: FromImage | FromTemplate
    steps: Sequence[Step] = ()
    start_command: str | None = None
    ready_command: str | None = None
    rebuild_from: int | None = None
    """The index of the first step that must not come from the cache."""
