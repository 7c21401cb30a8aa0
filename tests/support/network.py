"""A small world of network namespaces with no route out: a host, and what lies outside it."""

import os
import socket
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aenv_core.host.namespaces import entered_network, new_network

HOST = "11.0.0.2"
PUBLIC = "11.0.0.1"
PRIVATE = ("10.1.2.3", "172.16.0.9", "192.168.7.7", "169.254.9.9", "100.64.0.9", "203.0.113.9")
MTU = 1380

DEADLINE_SECONDS = 10


class Stack:
    """One network namespace."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.fd = new_network()
        self._resources = cleanup.enter_context(ExitStack())
        self._resources.callback(os.close, self.fd)

    def close(self) -> None:
        self._resources.close()

    def run(self, script: str) -> str:
        with entered_network(self.fd):
            return subprocess.check_output(["sh", "-ec", script], text=True)

    def _socket(self, kind: int = socket.SOCK_STREAM) -> socket.socket:
        with entered_network(self.fd):
            made = self._resources.enter_context(socket.socket(type=kind))
        made.settimeout(DEADLINE_SECONDS)
        return made

    def listen(self, port: int, kind: int = socket.SOCK_STREAM, address: str = "") -> socket.socket:
        listener = self._socket(kind)
        listener.bind((address, port))
        if kind == socket.SOCK_STREAM:
            listener.listen()
        return listener

    def connect(self, address: object, port: int, kind: int = socket.SOCK_STREAM) -> socket.socket:
        connection = self._socket(kind)
        connection.connect((str(address), port))
        return connection

    def reaches(self, address: object, port: int) -> bool:
        """Raises TimeoutError if the attempt is dropped in place of being refused."""
        try:
            self.connect(address, port).close()
        except TimeoutError:
            raise
        except OSError:
            return False
        return True

    def link_to(self, name: str, other: "Stack", other_name: str) -> None:
        peer = f"/proc/{os.getpid()}/fd/{other.fd}"
        self.run(f"ip link add {name} mtu {MTU} type veth peer {other_name} mtu {MTU} netns {peer}")
        self.run(f"ip link set {name} up")
        other.run(f"ip link set {other_name} up")


class World:
    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.host, self.outside = self.stack(), self.stack()
        self.host.run("echo 0 > /proc/sys/net/ipv4/ip_forward; ip link set lo up")
        self.host.link_to("wan", self.outside, "wan")
        self.host.run(f"ip addr add {HOST}/24 dev wan; ip route add default via {PUBLIC}")
        self.outside.run(f"ip link set lo up; ip addr add {PUBLIC}/24 dev wan")
        self.outside.run(f"ip route add default via {HOST}")
        self.outside.run("\n".join(f"ip addr add {address} dev lo" for address in PRIVATE))

    def stack(self) -> Stack:
        return Stack(self._cleanup)


@contextmanager
def isolated_world() -> Iterator[World]:
    """The calling thread, and the threads that it starts, are on the world's host."""
    with ExitStack() as cleanup:
        world = World(cleanup)
        with entered_network(world.host.fd):
            yield world
