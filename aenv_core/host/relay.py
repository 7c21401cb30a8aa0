"""Hands a connection to a process that outlives the server."""

import socket
import subprocess

from aenv_core.host.cgroups import Cgroup
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError


def spawn_relay(host: Host, a: socket.socket, b: socket.socket) -> None:
    """Have bytes copied both ways until both have ended. Blocks for some milliseconds.

    The caller still closes its own sockets.
    """
    home = Cgroup.of_home(host.instance)
    relays = home.child("relays")
    if "relays" not in home.children():
        home.create_parent()
    relays.create()
    result = subprocess.run(
        [host.agent, "relay", *relays.join_files],
        stdin=a.fileno(),
        stdout=b.fileno(),
        stderr=subprocess.PIPE,
        env={},
        start_new_session=True,
        check=False,
    )
    if result.returncode:
        raise AenvError(f"cannot start a relay: {result.stderr.decode(errors='replace').strip()}")
