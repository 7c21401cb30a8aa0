"""Hands a connection to a process that outlives the server."""

import socket
import subprocess
from collections.abc import Sequence

from aenv_core.host.cgroups import Cgroup
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError


def spawn_relay(host: Host, a: socket.socket, b: socket.socket) -> None:
    """Have bytes copied both ways until both have ended. Blocks for some milliseconds.

    The caller still closes its own sockets.
    """
    relays = Cgroup.of_home(host.instance).child("relays")
    relays.create()
    relays.favour()
    spawn_plain_relay(host, a, b, relays.join_files)


def spawn_plain_relay(
    host: Host, a: socket.socket, b: socket.socket, join_files: Sequence[str] = ()
) -> None:
    """By default it stays in the caller's cgroup, and then needs no root."""
    result = subprocess.run(
        [host.agent, "relay", *join_files],
        stdin=a.fileno(),
        stdout=b.fileno(),
        stderr=subprocess.PIPE,
        env={},
        start_new_session=True,
        check=False,
    )
    if result.returncode:
        raise AenvError(f"cannot start a relay: {result.stderr.decode(errors='replace').strip()}")
