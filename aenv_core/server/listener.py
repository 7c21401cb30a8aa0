"""The server's listening socket."""

import errno
import socket
from typing import Any

from aenv_core.model.errors import SetupError
from aenv_core.settings.cluster import LOOPBACK_NAMES, TlsSettings
from aenv_core.settings.values import split_address

BACKLOG = 65535
"""A trainer connects a whole batch at once. The kernel lowers this to net.core.somaxconn."""


def _resolve(address: str) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    # IPv4 first: clients of `localhost` all try it, but not all try IPv6.
    family, *_, endpoint = min(socket.getaddrinfo(*split_address(address), type=socket.SOCK_STREAM))
    return family, endpoint


def listens_on(listener: socket.socket, address: str) -> bool:
    try:
        return bool(listener.getsockname() == _resolve(address)[1])
    except (OSError, ValueError):  # `listen_on` reports a bad address
        return False


def listen_on(address: str, setting: str = "--listen") -> socket.socket:
    """Clients that connect while the server starts are answered once the server is ready."""
    try:
        family, endpoint = _resolve(address)
        listener = socket.create_server(
            endpoint, family=family, backlog=BACKLOG, dualstack_ipv6=endpoint[0] == "::"
        )
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"{address} is in use; stop what listens there, or choose another with {setting}. "
                "A stopped aenv server keeps its port for `restart_seconds`, or until its teardown"
            ) from error
        raise SetupError(
            f"cannot listen on {address} ({error}); give {setting} one of this host's addresses"
        ) from error
    # Accepted sockets inherit both options. Without TCP_NODELAY, a short reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def url_of(name: str, port: int, *, tls: bool = False) -> str:
    """How a client on this host reaches a listener."""
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
    scheme = "https" if tls else "http"
    return f"{scheme}://[{name}]:{port}" if ":" in name else f"{scheme}://{name}:{port}"


def client_url(name: str, port: int, tls: TlsSettings) -> str:
    """`url_of`, with another name if the server's own certificate does not cover this one."""
    if tls.names and name not in ("0.0.0.0", "::", *LOOPBACK_NAMES, *tls.names):
        name = tls.names[0]
    return url_of(name, port, tls=tls.is_on)
