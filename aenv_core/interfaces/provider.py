"""How a plugin offers backends and commands.

Terms:

- A *role* is a job that the core leaves to a plugin: VMM, block storage, snapshot store, scheduler
  or frontend. A *backend* is one implementation of a role.
- A *provider* is what a role's hook returns. It describes a backend, and can open it.
- A *home* is the folder with one server's state. Several homes can share a host.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from aenv_core.model.worker import ALONE, Worker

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
    """What a backend needs to know about this host and its server's home."""

    home: Path
    """The folder for state that must outlast the server."""
    cache: Path
    """The folder for downloaded and compiled files, which all homes share."""
    instance: str
    """Eight hex digits that tell this home's cgroups, links and tables from another's."""
    agent: Path
    """The static program to run as PID 1 in every sandbox."""
    worker: Worker = ALONE
    """Which of the server's processes opens the backend. Only the main one opens block storage."""


@dataclass(frozen=True)
class Provider(Generic[SettingsT, ContextT, BackendT]):
    """Describes a backend, and opens it. `probe`, `setup` and `teardown` may block.

    `open` and `setup` raise SetupError, with the cure in its message, if the backend cannot work.
    """

    api_version: int
    """The `API_VERSION` that the plugin was written for, as a literal."""
    settings: type[SettingsT]
    """The class that validates `[plugins.NAME]`. Keys that it does not declare are refused."""
    open: Callable[[SettingsT, ContextT], AbstractAsyncContextManager[BackendT]]
    """Yields the backend while the server runs. Gets a `Host`, or for a frontend the `Platform`."""
    priority: int = 0
    """`auto` chooses the provider with the highest priority whose probe finds no failure."""
    probe: Callable[[SettingsT, Host], Sequence[Finding]] | None = None
    """Checks the host, for `aenv doctor` and before the server starts."""
    setup: Callable[[SettingsT, Host, Callable[[str], None]], None] | None = None
    """Installs what the backend needs on this host, and reports its progress to the callback."""
    teardown: Callable[[SettingsT, Host], None] | None = None
    """Stops and removes all that the backend has running for this home. Stored data stays."""
    runs_in_workers: bool = False
    """Set by a VMM that is a `WorkerVmm`. With any other VMM, a node has one worker."""


@dataclass(frozen=True)
class CliCommand:
    """A subcommand of `aenv`. `load` is called only to run it. Click's `obj` is `Services`."""

    name: str
    summary: str
    load: Callable[[], click.Command]
    aliases: Sequence[str] = ()


@dataclass(frozen=True)
class ServerAccess:
    """The server that a command should call, and its API key. Send the key nowhere else."""

    url: str
    key: str = field(repr=False)
    source: str
    """Where the key came from, for messages."""
    authority: str | None = field(default=None, repr=False)
    """In PEM: a certificate authority to trust for this server, besides the system's."""


class Services(Protocol):
    """What the core does for a plugin's command."""

    def __call__(self) -> ServerAccess:
        """Find the server that the user has chosen."""

    def images(self, config: Path | None) -> ImageTools:
        """Tools with the image settings of the file `config`, or of the usual settings file."""
