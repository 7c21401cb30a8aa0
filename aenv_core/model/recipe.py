"""The recipes that builds follow."""

from collections.abc import Mapping, Sequence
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
class FromDockerfile:
    """What Docker would build from this text."""

    text: str
    upload: str | None = None
    """The tar of its context."""
    arguments: Mapping[str, str] = field(default_factory=dict)
    target: str | None = None
    image: str | None = None
    """Replaces the base of the target stage."""
    login: RegistryLogin | None = None
    """For the registry of the image that the target stage is built on."""
    cmd: Sequence[str] | None = None
    """Replaces CMD, as the arguments of `docker run` do."""


@dataclass(frozen=True)
class Recipe:
    base: FromImage | FromTemplate | FromDockerfile
    steps: Sequence[Step] = ()
    start_command: str | None = None
    ready_command: str | None = None
    rebuild_from: int | None = None
    """The index of the first step that must not come from the cache."""
