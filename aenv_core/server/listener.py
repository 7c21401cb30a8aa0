"""The server's listening socket."""

import errno
import socket

from aenv_core.model.errors import SetupError
from aenv_core.settings.values import split_address

BACKLOG = 65535
"""A trainer connects a whole batch at once. The kernel lowers this to net.core.somaxconn."""


def listen_on(address: str, setting: str = "--listen") -> socket.socket:
    """Clients that connect while the server starts are answered once it is ready."""
    name, port = split_address(address)
    try:
        # IPv4 first: clients of `localhost` all try it, but not all try IPv6.
        family, *_, endpoint = min(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM))
        listener = socket.create_server(
            endpoint, family=family, backlog=BACKLOG, dualstack_ipv6=name == "::"
        )
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise SetupError(
                f"{address} is in use; stop what listens there, or choose another with {setting}"
            ) from error
        raise SetupError(
            f"cannot listen on {address} ({error}); give {setting} one of this host's addresses"
        ) from error
    # Accepted sockets inherit both. Without the first, a short reply can wait 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener


def url_of(name: str, port: int, *, tls: bool = False) -> str:
    """How a client on this host reaches a listener."""
    name = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(name, name)
    scheme = "https" if tls else "http"
    return f"{scheme}://[{name}]:{port}" if ":" in name else f"{scheme}://{name}:{port}"
