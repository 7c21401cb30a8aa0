"""The frontend role: an API over `Platform`."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from starlette.types import ASGIApp, Scope

from aenv_core.model.errors import AenvError


@dataclass(frozen=True)
class PortTarget:
    """Has the core's proxy pass a request, or a WebSocket, to a port of a sandbox."""

    sandbox_id: str
    port: int
    refuse: Callable[[AenvError], ASGIApp]
    """Makes the HTTP reply for when the sandbox or its port cannot be reached."""
    drop_headers: Sequence[bytes] = ()
    """Lower-case names of the headers that the sandbox must not see."""
    admit: Callable[[Scope], Awaitable[Scope]] | None = None
    """Gives the request to pass on, or raises an AenvError. Only then is the sandbox woken."""


@dataclass(frozen=True)
class SandboxCall:
    """A request that the frontend serves itself, on the sandbox's own node.

    A gateway passes the request to that node, where the frontend is asked again.
    """

    app: ASGIApp
    locate: Callable[[], Awaitable[str]]
    """Gives the sandbox's id, or raises an AenvError."""
    refuse: Callable[[AenvError], ASGIApp]
    """Makes the HTTP reply for when the sandbox cannot be reached."""


class Frontend(Protocol):
    """One that serves pages to browsers also sets `has_pages = True`.

    Sandboxes' pages then run only under their own host names, and never on the server's origin.
    """

    def for_sandbox(self, scope: Scope) -> ASGIApp | SandboxCall | PortTarget | None:
        """Claim a request that is addressed to a sandbox. Asked before any route is tried."""

    def for_api(self, scope: Scope) -> ASGIApp | None:
        """Claim a request for one of this frontend's own routes."""
