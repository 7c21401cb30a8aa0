"""What frontends may call. Whatever takes an `owner` sees only that owner's things."""

import socket
from collections.abc import AsyncIterable, Callable, Sequence
from typing import Protocol

from aenv_core.interfaces.guest import Files, Processes
from aenv_core.model.sandbox import Sandbox, SandboxRequest
from aenv_core.model.template import Build, LogLine, Recipe, Tag, Template


class RunningSandbox(Protocol):
    @property
    def record(self) -> Sandbox: ...

    @property
    def processes(self) -> Processes: ...

    @property
    def files(self) -> Files: ...

    async def dial(self, port: int) -> socket.socket:
        """Connect to a TCP port, even one bound to loopback. Raises PortClosedError."""

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Have `callback` called once when the sandbox ends. Returns what cancels that."""


class Sandboxes(Protocol):
    """An unknown or ended sandbox raises SandboxNotFoundError."""

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        """Raises CapacityError on a full node, and NotFoundError for the template."""

    async def get(self, owner: str, sandbox_id: str) -> Sandbox: ...

    async def list(self, owner: str) -> Sequence[Sandbox]:
        """Newest first."""

    async def set_timeout(
        self, owner: str, sandbox_id: str, seconds: float, *, extend_only: bool = False
    ) -> Sandbox: ...

    async def kill(self, owner: str, sandbox_id: str) -> None: ...

    async def enter(self, sandbox_id: str) -> RunningSandbox:
        """For traffic to a sandbox, which carries no API key. The caller checks its token."""

    def local(self) -> Sequence[Sandbox]:
        """Every owner's sandboxes on this node, for requests that name none."""


class Templates(Protocol):
    """An unknown template or build raises NotFoundError. `template` is an id or a name."""

    async def get(self, owner: str, template: str) -> Template: ...

    async def tags(self, owner: str, template: str) -> Sequence[Tag]:
        """A tag moves to a build when that is ready. A new one points at it while it builds."""

    async def register_build(
        self,
        owner: str,
        name: str,
        tags: Sequence[str] = (),
        cpus: int | None = None,
        memory_mb: int | None = None,
    ) -> Build:
        """Make a waiting build, and its template if that is new. No tags means `default`."""

    async def start_build(self, owner: str, build_id: str, recipe: Recipe) -> Build:
        """Returns once it is building. Raises ConflictError if it has another recipe already."""

    async def get_build(self, owner: str, build_id: str) -> Build: ...

    async def logs(self, owner: str, build_id: str, offset: int, limit: int) -> Sequence[LogLine]:
        """All of a build's lines are here before it reads as ready or failed."""

    async def has_upload(self, owner: str, upload: str) -> bool: ...

    async def put_upload(self, owner: str, upload: str, tar: AsyncIterable[bytes]) -> None:
        """Keep a tar, plain or gzipped, for `Copy` steps. `upload` is the caller's hex digest."""


class Platform(Protocol):
    @property
    def sandboxes(self) -> Sandboxes: ...

    @property
    def templates(self) -> Templates: ...

    @property
    def proxy_domains(self) -> Sequence[str]:
        """The operator's domains for sandbox ports, each with an optional `:port`. May be empty."""

    async def authenticate(self, api_key: str) -> str:
        """The key's owner. Raises UnauthenticatedError."""

    def sign(self, message: str) -> str:
        """A MAC in hex under the home's secret, for URLs that carry no key."""
