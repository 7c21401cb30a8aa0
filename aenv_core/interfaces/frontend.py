"""The frontend role: serves an API over `Platform`.

The server offers each request to the frontends, first through `for_sandbox` and then through
`for_api`. A frontend *claims* the request by returning what should handle it, and otherwise returns
None. Frontends run on nodes and on gateways, and check every key and token themselves.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Scope

from aenv_core.model.errors import AenvError


@dataclass(frozen=True)
class PortTarget:
    """Asks the core's proxy to pass a request or a WebSocket to a port of a sandbox."""

    sandbox_id: str
    port: int
    refuse: Callable[[AenvError], ASGIApp]
    """Makes the HTTP reply for an error that keeps the request from the sandbox or its port."""
    drop_headers: Sequence[bytes] = ()
    """Lower-case names of the headers that the sandbox must not see."""
    admit: Callable[[Scope], Awaitable[Scope]] | None = None
    """Returns the request to pass on, or raises an AenvError. Only then is the sandbox woken."""


@dataclass(frozen=True)
class SandboxCall:
    """A request that the frontend serves itself, but only on the node that runs the sandbox.

    A gateway passes the request to that node, whose frontend claims it again and runs `app`.
    """

    app: ASGIApp
    locate: Callable[[], Awaitable[str]]
    """Returns the sandbox's id, or raises an AenvError, which goes to `refuse`.

    It may set the request's `headers` anew, to tell the sandbox's node what it has found.
    """
    refuse: Callable[[AenvError], ASGIApp]
    """Makes the HTTP reply for an error that keeps the request from the sandbox."""


class Frontend(Protocol):
    """An API. A frontend that serves pages to browsers must also set `has_pages = True`.

    With `has_pages`, sandboxes' own pages run only under the sandboxes' host names, and never on
    the server's origin, where they could read the frontend's data.
    """

    def for_sandbox(self, scope: Scope) -> ASGIApp | SandboxCall | PortTarget | None:
        """Claim a request that is addressed to a sandbox. Asked for every request, so be quick."""

    def for_api(self, scope: Scope) -> ASGIApp | None:
        """Claim a request for one of this frontend's own routes."""
