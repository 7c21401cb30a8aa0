"""What frontends may call. Whatever takes an `owner` sees only that owner's things."""

import socket
from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from typing import Protocol

from aenv_core.interfaces.admin import Keys, Nodes
from aenv_core.interfaces.guest import Files, Processes, Trees
from aenv_core.interfaces.history import History
from aenv_core.model.activity import Entry, Sample
from aenv_core.model.errors import AenvError
from aenv_core.model.network import Egress
from aenv_core.model.recipe import Recipe
from aenv_core.model.record import Record
from aenv_core.model.sandbox import RequestKey, Resumption, Sandbox, SandboxRequest, Tier
from aenv_core.model.template import Build, LogLine, Overview, Tag, Template


class RunningSandbox(Protocol):
    """One stretch of running. A pause or a rollback ends it as a kill does; a snapshot does not."""

    @property
    def record(self) -> Sandbox: ...

    @property
    def processes(self) -> Processes: ...

    @property
    def files(self) -> Files: ...

    @property
    def trees(self) -> Trees: ...

    @property
    def ending(self) -> AenvError | None:
        """What its calls raise, once it has ended."""

    async def dial(self, port: int) -> socket.socket:
        """Connect to a TCP port, even one bound to loopback. Raises PortClosedError."""

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Have `callback` called once when this stretch ends. Returns what cancels that."""


class Sandboxes(Protocol):
    """An unknown or ended sandbox raises SandboxNotFoundError.

    A change that has begun goes on to its end if its caller leaves. One that raises leaves the
    sandbox in the state that it had. A call whose `RequestKey` has a receipt makes nothing, and
    raises RepeatedRequestError.
    """

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        """Raises CapacityError if there is no room, and NotFoundError for the template."""

    async def get(self, owner: str, sandbox_id: str) -> Sandbox: ...

    async def list(self, owner: str) -> Sequence[Sandbox]:
        """Newest first."""

    async def set_timeout(
        self, owner: str, sandbox_id: str, seconds: float, *, only_extend: bool = False
    ) -> Sandbox:
        """Raises SandboxPausedError."""

    async def set_retention(self, owner: str, sandbox_id: str, seconds: float | None) -> Sandbox:
        """For one that is paused, it counts from now."""

    async def samples(self, owner: str, sandbox_id: str) -> Sequence[Sample]:
        """Oldest first. The last is fresh if it runs and answers."""

    async def log(self, owner: str, sandbox_id: str) -> Sequence[Entry]:
        """Oldest first. Its last lines can be read for as long as its record."""

    async def record(self, owner: str, sandbox_id: str) -> Record:
        """Also of one that has ended. It has all that happened before this call."""

    async def set_egress(self, owner: str, sandbox_id: str, egress: Egress) -> Sandbox:
        """Replace its rules, whether it runs or is paused. Forks get them too."""

    async def pause(self, owner: str, sandbox_id: str, *, memory: bool = True) -> bool:
        """Returns False if it was paused already. Without `memory`, only its disk is kept."""

    async def ping(self, owner: str, sandbox_id: str) -> None:
        """Returns once its agent has answered. Raises SandboxPausedError."""

    async def wait_for_tier(self, owner: str, sandbox_id: str, tier: Tier) -> Sandbox:
        """Take a paused sandbox there now. Raises what stops it, or ConflictError if it runs."""

    async def resume(
        self, owner: str, sandbox_id: str, request: Resumption
    ) -> tuple[Sandbox, bool]:
        """The flag is False if it was running, in which case its timeout is only ever extended.

        A boot can have any size. Otherwise memory can only grow, and only on some backends.
        """

    async def snapshot(
        self,
        owner: str,
        sandbox_id: str,
        name: str | None = None,
        *,
        memory: bool = True,
        key: RequestKey | None = None,
    ) -> Build:
        """Keep it as a template's ready build. `name` may end in `:tag`. Raises CannotSaveError."""

    async def fork(
        self,
        owner: str,
        sandbox_id: str,
        count: int,
        timeout_seconds: float,
        *,
        key: RequestKey | None = None,
    ) -> Sequence[Sandbox | AenvError]:
        """A result for each child. If the caller leaves, and gave no key, no child stays."""

    async def rollback(self, owner: str, sandbox_id: str, snapshot: str) -> Sandbox:
        """Replace its disk and memory with a snapshot's, or any template's. It then runs."""

    async def kill(self, owner: str, sandbox_id: str) -> None: ...

    async def find(self, sandbox_id: str) -> Sandbox:
        """For traffic to a sandbox, which carries no API key. The caller checks its token."""

    async def enter(self, sandbox_id: str, *, wake: bool = True) -> RunningSandbox:
        """Likewise. Raises SandboxPausedError, unless it wakes on traffic and kept its memory.

        It works only on the sandbox's own node, so call it from the app of a `SandboxCall`.
        """

    async def access_tokens(self) -> Mapping[str, str]:
        """Of every owner's sandboxes, by id, for requests that name none."""


class Templates(Protocol):
    """An unknown template or build raises NotFoundError. `template` is an id or a name."""

    async def get(self, owner: str, template: str) -> Template: ...

    async def list(self, owner: str) -> Sequence[Overview]:
        """Newest first. Those that hold snapshots of sandboxes are left out."""

    async def overview(self, owner: str, template: str) -> Overview: ...

    async def add_tags(self, owner: str, reference: str, tags: Sequence[str]) -> Build:
        """Point them at the ready build that `template:tag` or `template:build id` names."""

    async def remove_tags(self, owner: str, template: str, tags: Sequence[str]) -> None:
        """Tags that it lacks are no error. A snapshot goes with its last tag."""

    async def tags(self, owner: str, template: str) -> Sequence[Tag]:
        """A tag moves to a build when that is ready. A new one points at it while it builds."""

    async def snapshots(self, owner: str) -> Sequence[Build]:
        """The builds that are snapshots of sandboxes, newest first."""

    async def delete(self, owner: str, template: str) -> None:
        """With `:tag`, only that tag, and the template with its last. Its sandboxes live on."""

    async def register_build(
        self,
        owner: str,
        name: str,
        tags: Sequence[str] = (),
        cpus: int | None = None,
        memory_mb: int | None = None,
        min_disk_mb: int = 0,
        *,
        key: RequestKey | None = None,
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
    def history(self) -> History: ...

    @property
    def keys(self) -> Keys: ...

    @property
    def nodes(self) -> Nodes: ...

    @property
    def proxy_domains(self) -> Sequence[str]:
        """The operator's domains for sandbox ports, each with an optional `:port`. May be empty."""

    async def authenticate(self, api_key: str) -> str:
        """The key's owner. Raises UnauthenticatedError."""

    def sign(self, message: str) -> str:
        """A MAC in hex under the home's or the cluster's secret, for URLs that carry no key."""
