"""How a plugin offers a backend."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

if TYPE_CHECKING:
    import click
    from pydantic import BaseModel

    from aenv_core.interfaces.images import ImageTools
    from aenv_core.model.node import Finding

API_VERSION = 1

SettingsT = TypeVar("SettingsT", bound="BaseModel")
ContextT = TypeVar("ContextT")
BackendT = TypeVar("BackendT")


@dataclass(frozen=True)
class Host:
    """Where a home keeps things on this machine."""

    home: Path
    cache: Path
    """Downloaded and compiled assets, shared by all homes."""
    instance: str
    """Eight hex digits that tell this home's cgroups, links and tables from another's."""
    agent: Path
    """The static program to run as PID 1 in every sandbox."""


@dataclass(frozen=True)
class Provider(Generic[SettingsT, ContextT, BackendT]):
    """A backend before it is opened. `probe`, `setup` and `teardown` may block."""

    api_version: int
    """The `API_VERSION` that the plugin was written for, as a literal."""
    settings: type[SettingsT]
    """Validates `[plugins.NAME]`. Keys that it does not declare are refused."""
    open: Callable[[SettingsT, ContextT], AbstractAsyncContextManager[BackendT]]
    priority: int = 0
    """`auto` takes the highest whose probe finds no failure."""
    probe: Callable[[SettingsT, Host], Sequence[Finding]] | None = None
    setup: Callable[[SettingsT, Host, Callable[[str], None]], None] | None = None
    """Gets what the backend needs on this host, and tells the callback what it does."""
    teardown: Callable[[SettingsT, Host], None] | None = None
    """Stops and removes all that the backend has running for this home. Stored data stays."""


@dataclass(frozen=True)
class CliCommand:
    """A subcommand of `aenv`, imported only when it is run. Its context's `obj` is `Services`."""

    name: str
    summary: str
    load: Callable[[], click.Command]
    aliases: Sequence[str] = ()


@dataclass(frozen=True)
class ServerAccess:
    """The server that a command is to call. Send the key nowhere else."""

    url: str
    key: str = field(repr=False)
    source: str
    """Where the key came from, for messages."""


class Services(Protocol):
    """What the core does for a plugin's command."""

    def __call__(self) -> ServerAccess:
        """The server that the user has chosen."""

    def images(self, config: Path | None) -> ImageTools:
        """`config` names the settings file, or leaves it to be found."""
