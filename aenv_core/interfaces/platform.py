"""`Platform`: all that a frontend may ask of the core, on a single server or on a gateway.

Terms:

- An *owner* is the name of an API key, as `Platform.authenticate` returns it. A method that takes
  an owner sees only that owner's things. Those of other owners read as not found.
- A *sandbox* is running or paused until it ends. It keeps its id through pauses and rollbacks.
- A sandbox's *timeout* limits how long it runs, and its *retention* how long it stays paused.
- A sandbox may be a *group*: see `model.group`. `get`, `find`, `enter`, `ping`, `samples`,
  `changes`, `set_phase` and `resume` also take a sidecar's member id, and `log` and `record` then
  answer for its group. The other methods raise InvalidRequestError for it.
- A *template* is a name for *builds*, and a *tag* points at one of these. Sandboxes start from
  ready builds. A snapshot that a user takes of a sandbox is a build too.
- A *reference* names a build: `template`, `template:tag` or `template:build id`.

Any method can raise InvalidRequestError for a bad argument, and UnavailableError if the catalog or
a node is out of reach. A method that is given a `RequestKey` which already has a receipt makes
nothing, and raises RepeatedRequestError.
"""

import socket
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from typing import Protocol

from aenv_core.interfaces.admin import Keys, Nodes
from aenv_core.interfaces.guest import Files, Processes, Trees
from aenv_core.interfaces.history import History
from aenv_core.interfaces.packages import Recordings, Secrets
from aenv_core.interfaces.volumes import Volumes
from aenv_core.model.activity import Entry, Sample
from aenv_core.model.episode import Change, PhaseChange
from aenv_core.model.errors import AenvError
from aenv_core.model.network import Egress
from aenv_core.model.recipe import Recipe
from aenv_core.model.record import Record
from aenv_core.model.sandbox import (
    RequestKey,
    Resumption,
    Sandbox,
    SandboxFilter,
    SandboxPage,
    SandboxRequest,
    Tier,
)
from aenv_core.model.snapshot import ImageCommand
from aenv_core.model.template import (
    Build,
    LogLine,
    Overview,
    Prefetch,
    Pull,
    PullRequest,
    SnapshotFilter,
    SnapshotTerms,
    Tag,
    Template,
)


class RunningSandbox(Protocol):
    """Access to the inside of a sandbox, from `Sandboxes.enter`.

    The access *ends* when the sandbox is paused, rolled back or ended. A snapshot or a fork does
    not end it. After a resume or a rollback, call `enter` again.
    """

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
        """The error that every call raises now that the access has ended, or None before that."""

    async def dial(self, port: int) -> socket.socket:
        """Connect to a TCP port, on loopback too if `Ingress` allows. Raises PortClosedError."""

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Call `callback` once when the access ends. Returns a function that cancels this."""


class Sandboxes(Protocol):
    """Creates, changes and ends sandboxes. An unknown or ended id raises SandboxNotFoundError.

    A change that has begun is finished even if its caller is cancelled. A change that raises leaves
    the sandbox in the state that it had.

    `create`, `resume` and `rollback` may need room for a machine. They raise CapacityError if no
    node has room, QuotaError if the owner is at a limit, and PermissionDeniedError if the sandbox
    alone exceeds that limit. `fork` returns these errors for each child.
    """

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        """Start a sandbox. Raises NotFoundError if the template has no such ready build."""

    async def get(self, owner: str, sandbox_id: str) -> Sandbox:
        """Describe a running or paused sandbox, without waking it."""

    async def list(self, owner: str) -> Sequence[Sandbox]:
        """The owner's running and paused sandboxes, newest first."""

    async def search(
        self, owner: str, wanted: SandboxFilter, page: SandboxPage
    ) -> Sequence[Sandbox]:
        """A page of the owner's sandboxes that pass the filter."""

    async def count_matches(self, owner: str, wanted: SandboxFilter) -> int:
        """How many of the owner's sandboxes pass the filter."""

    async def set_timeout(
        self, owner: str, sandbox_id: str, seconds: float, *, only_extend: bool = False
    ) -> Sandbox:
        """End the timeout `seconds` from now. A paused sandbox raises SandboxPausedError."""

    async def set_retention(self, owner: str, sandbox_id: str, seconds: float | None) -> Sandbox:
        """Set the retention, or remove it with None. For a paused sandbox, it counts from now."""

    async def samples(self, owner: str, sandbox_id: str) -> Sequence[Sample]:
        """The sandbox's metrics, oldest first. A sandbox that runs and answers is measured now."""

    async def log(self, owner: str, sandbox_id: str) -> Sequence[Entry]:
        """The sandbox's log, oldest first. After the end, the record keeps the last entries."""

    async def record(self, owner: str, sandbox_id: str) -> Record:
        """The sandbox's record, with all that happened before this call. Works after the end."""

    async def set_phase(self, owner: str, sandbox_id: str, change: PhaseChange) -> Record:
        """Tell where the running sandbox's episode is, and return the record. Safe to repeat.

        A verifier first waits for its turn. In a group, it runs in the member that `sandbox_id`
        names. Raises UnsupportedError if the VMM or the agent cannot defend a shared verifier.
        """

    async def changes(
        self, owner: str, sandbox_id: str, after: str, limit: int
    ) -> Sequence[Change]:
        """What differs from the running sandbox's template: the first paths that sort `after`."""

    async def set_egress(self, owner: str, sandbox_id: str, egress: Egress) -> Sandbox:
        """Replace the egress rules of a running or paused sandbox. Later forks inherit them."""

    async def pause(self, owner: str, sandbox_id: str, *, memory: bool = True) -> bool:
        """Pause the sandbox, or return False if it was paused already.

        Without `memory`, only the disk is kept. Waits for the tier in the setting `pause.wait_for`,
        and raises what keeps the sandbox from that tier.
        """

    async def ping(self, owner: str, sandbox_id: str) -> None:
        """Return once the agent has answered. A paused sandbox raises SandboxPausedError."""

    async def wait_for_tier(self, owner: str, sandbox_id: str, tier: Tier) -> Sandbox:
        """Take a paused sandbox to `tier` now, and wait until it is there.

        Raises ConflictError if the sandbox runs, and otherwise the error that keeps it from the
        tier, such as CannotSaveError or DiskFullError.
        """

    async def resume(
        self, owner: str, sandbox_id: str, request: Resumption
    ) -> tuple[Sandbox, bool]:
        """Resume the sandbox, and return it with whether it was paused.

        A sandbox that was running only has its timeout extended, never shortened. A sandbox that
        boots can take any size. One that keeps its memory can change its CPUs and gain memory, if
        the VMM resizes. For any other size, a paused sandbox raises UnsupportedError, and a running
        sandbox keeps its size.
        """

    async def snapshot(
        self,
        owner: str,
        sandbox_id: str,
        name: str | None = None,
        *,
        memory: bool = True,
        key: RequestKey | None = None,
        terms: SnapshotTerms | None = None,
    ) -> Build:
        """Save the sandbox, which stays as it is, as a ready build of `name` or `name:tag`.

        Raises CannotSaveError if the guest holds something that cannot be saved, DiskFullError if
        the files do not fit, and ConflictError if `name` is a built template.
        """

    async def fork(
        self,
        owner: str,
        sandbox_id: str,
        count: int,
        timeout_seconds: float,
        *,
        key: RequestKey | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Sequence[Sandbox | AenvError]:
        """Save the sandbox once, start `count` copies, and return each child or its error.

        Raises as `snapshot` does if the save fails. If the caller is cancelled and gave no `key`,
        all children are ended. `labels` take the place of the parent's.
        """

    async def rollback(self, owner: str, sandbox_id: str, snapshot: str) -> Sandbox:
        """Give the sandbox the disk and memory of the build that `snapshot` refers to, and run it.

        Raises NotFoundError if there is no such ready build.
        """

    async def save_volumes(self, owner: str, sandbox_id: str) -> None:
        """Make what the sandbox has written to its volumes their next versions.

        The sandbox stands still for a moment. Raises nothing for one that has just ended.
        """

    async def kill(self, owner: str, sandbox_id: str) -> None:
        """End a running or paused sandbox, without waiting for a change that is under way."""

    async def find(self, sandbox_id: str) -> Sandbox:
        """Like `get`, for traffic that carries no API key. The caller must check its token."""

    async def enter(self, sandbox_id: str, *, wake: bool = True) -> RunningSandbox:
        """Get access to the inside of a sandbox. As with `find`, the caller must check a token.

        With `wake`, a paused sandbox is resumed if it wakes on traffic and kept its memory. Any
        other paused sandbox raises SandboxPausedError. A gateway raises UnsupportedError, so call
        this from the app of a `SandboxCall`, which runs on the sandbox's node.
        """

    async def access_tokens(self) -> Mapping[str, str]:
        """All owners' access tokens by sandbox or member id, for a request that names neither."""

    def access_token_batches(self) -> AsyncIterator[Mapping[str, str]]:
        """`access_tokens` in parts, the newest sandboxes first, so that a search can stop early."""

    async def access_token(self, sandbox_id: str) -> str | None:
        """One of `access_tokens`, or None. Unlike `find`, this needs no answer from a node."""


class Templates(Protocol):
    """Templates, their builds and their tags. `template` is a template's id or name.

    An unknown template or build raises NotFoundError. Making a template beyond the owner's limit
    raises PermissionDeniedError.
    """

    async def get(self, owner: str, template: str) -> Template:
        """Look a template up."""

    async def list(self, owner: str, page: SandboxPage | None = None) -> Sequence[Overview]:
        """The owner's templates, newest first, without those that hold snapshots of sandboxes."""

    async def count(self, owner: str) -> int:
        """How many templates `list` has on all its pages."""

    async def pull(self, owner: str, request: PullRequest, wait_seconds: float | None) -> Pull:
        """Make the owner's template of an image, unless that exists. Safe to repeat.

        The pull goes on after `wait_seconds`, and if the caller leaves. Raises NotFoundError for
        an unknown image, and ImageError for one that cannot be fetched.
        """

    async def find_or_pull(self, owner: str, name: str) -> str:
        """`name` if it refers to a template, or else the template of that image, once pulled."""

    async def prefetch(self, owner: str, names: Sequence[str], copies: int) -> Sequence[Prefetch]:
        """Have each template or image fetched to `copies` nodes, which creates then prefer.

        Returns at once, with the state of each name. A repeat tells how far they have come.
        """

    async def overview(self, owner: str, template: str) -> Overview:
        """One template, with its builds and its count of starts."""

    async def add_tags(self, owner: str, reference: str, tags: Sequence[str]) -> Build:
        """Point the tags at the ready build that `reference` names, and return that build."""

    async def remove_tags(self, owner: str, template: str, tags: Sequence[str]) -> None:
        """Remove the tags, ignoring unknown ones. A sandbox's snapshot goes with its last tag."""

    async def tags(self, owner: str, template: str) -> Sequence[Tag]:
        """The template's tags. A tag moves to a build once that is ready; a new tag, at once."""

    async def snapshots(
        self, owner: str, wanted: SnapshotFilter | None = None, page: SandboxPage | None = None
    ) -> Sequence[Build]:
        """The builds that are snapshots of sandboxes, newest first."""

    async def delete_snapshots(self, owner: str, labels: Mapping[str, str]) -> int:
        """Delete the snapshots that have all these labels, and return their number."""

    async def delete(self, owner: str, template: str) -> None:
        """Delete a template, or with `template:tag` one tag. The last tag takes the template along.

        The template's sandboxes run on. Raises ConflictError while the template is being built.
        """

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
        """Make a build for `start_build`, and its template if new. No `tags` means `default`.

        Raises ConflictError if a sandbox's snapshot has that name and one of the tags.
        """

    async def start_build(self, owner: str, build_id: str, recipe: Recipe) -> Build:
        """Start a registered build, and return at once. `get_build` tells how the build ends.

        Safe to repeat with the same recipe. Raises ConflictError if the build has another recipe.
        """

    async def get_build(self, owner: str, build_id: str) -> Build:
        """A build with its present state."""

    async def command(self, owner: str, build_id: str) -> ImageCommand:
        """What a ready build has left to its client to run. Raises NotFoundError."""

    async def has_memory(self, owner: str, build_id: str) -> bool:
        """Whether a sandbox from the build is restored with its processes, and not booted."""

    async def logs(self, owner: str, build_id: str, offset: int, limit: int) -> Sequence[LogLine]:
        """A page of the build's log. The log is complete before the build reads ready or failed."""

    async def has_upload(self, owner: str, upload: str) -> bool:
        """Whether the server still has the tar that `put_upload` kept under this name."""

    async def put_upload(self, owner: str, upload: str, tar: AsyncIterable[bytes]) -> None:
        """Keep a plain or gzipped tar for builds to copy from. `upload`, a hex digest, names it.

        Raises InvalidRequestError for a bad or oversized tar, and DiskFullError if it does not fit.
        """


class Platform(Protocol):
    @property
    def sandboxes(self) -> Sandboxes: ...

    @property
    def templates(self) -> Templates: ...

    @property
    def history(self) -> History: ...

    @property
    def recordings(self) -> Recordings: ...

    @property
    def secrets(self) -> Secrets: ...

    @property
    def volumes(self) -> Volumes: ...

    @property
    def keys(self) -> Keys: ...

    @property
    def nodes(self) -> Nodes: ...

    @property
    def proxy_domains(self) -> Sequence[str]:
        """The operator's domains for sandbox ports, each with an optional `:port`. May be empty."""

    async def authenticate(self, api_key: str) -> str:
        """The owner of an API key. Raises UnauthenticatedError if the key is wrong or revoked."""

    def sign(self, message: str) -> str:
        """A hex MAC of `message` under the home's or cluster's secret, for URLs with no key."""
