"""Records what crosses a link of a namespace that the test made."""

import socket
from contextlib import contextmanager, suppress

from aenv_core.host.namespaces import entered_network

_ALL_PROTOCOLS = 3
_SO_RCVBUFFORCE = 33


@contextmanager
def captured(stack, link):
    """The list is filled at the end of the block."""
    with entered_network(stack.fd), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as opened:
        opened.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 32 << 20)
        opened.bind((link, _ALL_PROTOCOLS))
        listener = opened.dup()
    packets = []
    with listener:
        yield packets
        with suppress(BlockingIOError):
            while True:
                packets.append(listener.recv(1 << 17, socket.MSG_DONTWAIT))
