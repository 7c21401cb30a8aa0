"""Moving the calling thread between namespaces. Python 3.11 has no `os.setns`."""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

CLONE_FS = 0x00000200
CLONE_NEWNS = 0x00020000
CLONE_NEWNET = 0x40000000


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _check(result: int, call: str) -> None:
    if result != 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}")


def setns(fd: int, kind: int) -> None:
    _check(_libc().setns(fd, kind), "setns")


def unshare(flags: int) -> None:
    _check(_libc().unshare(flags), "unshare")


def open_current_network() -> int:
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _returning() -> Iterator[None]:
    origin = open_current_network()
    try:
        yield
    finally:
        try:
            setns(origin, CLONE_NEWNET)
        finally:
            os.close(origin)


@contextmanager
def entered_network(fd: int) -> Iterator[None]:
    """Run the block in a network namespace. Sockets made there stay there. Never await in it."""
    with _returning():
        setns(fd, CLONE_NEWNET)
        yield


def new_network() -> int:
    """Make a network namespace, which lives as long as the returned descriptor."""
    with _returning():
        unshare(CLONE_NEWNET)
        return open_current_network()
