"""What the browser's tests share."""

import socket
import threading
from contextlib import contextmanager, suppress

MARKUP = "<img src=x onerror=alert(1)><em>&amp;\"'</em>"


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


class Bridge:
    """Joins each connection of a listener in another network to a port of this one's loopback."""

    def __init__(self, listener, port):
        self._listener = listener
        self._port = port
        self._added = b""
        listener.settimeout(None)
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def adding(self, headers):
        """As a reverse proxy does. Playwright adds no header when a worker is fetched."""
        self._added = "".join(f"{name}: {value}\r\n" for name, value in headers.items()).encode()
        try:
            yield
        finally:
            self._added = b""

    def _with_headers(self, data):
        return data.replace(b" HTTP/1.1\r\n", b" HTTP/1.1\r\n" + self._added, 1)

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        with near, suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as far:
            back = threading.Thread(target=_copy, args=[far, near], daemon=True)
            back.start()
            _copy(near, far, self._with_headers)
            back.join()


def _copy(source, sink, change=bytes):
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(change(data))
    with suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)
