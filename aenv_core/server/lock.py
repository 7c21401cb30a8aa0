"""Lets one process at a time run or tear down a home."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_core.host.descriptors import closing_fd
from aenv_core.model.errors import SetupError

AUTHORITY_FILE = "authority.pem"
"""In the home: the server's own authority, if it has one. Clients must trust it at the URL."""

_NAME = "lock"


class HomeLock:
    """The held lock. Its file says who holds it."""

    def __init__(self, descriptor: int, command: str) -> None:
        self._descriptor = descriptor
        self._command = command

    def announce(self, url: str | None) -> None:
        """Tell other commands which process holds the lock, and at which URL it serves."""
        holder = {"command": self._command, "pid": os.getpid(), "url": url}
        # Padded and never truncated, so that a full disk cannot stop a restart or a teardown.
        os.pwrite(self._descriptor, json.dumps(holder).ljust(256).encode(), 0)


@contextmanager
def lock_home(home: Path, command: str) -> Iterator[HomeLock]:
    with closing_fd(os.open(home / _NAME, os.O_RDWR | os.O_CREAT, 0o600)) as descriptor:
        try:
            # Unlike flock, this is not inherited, so no sandbox keeps a dead server's lock.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            holder = _holder(descriptor)
            who = f"`aenv {holder['command']}` (process {holder['pid']})" if holder else "aenv"
            raise SetupError(
                f"{home} is in use by {who}; stop that first, or set AENV_HOME_PATH to another home"
            ) from None
        lock = HomeLock(descriptor, command)
        lock.announce(None)
        yield lock


def served_url(home: Path) -> str | None:
    """The URL of the home's running server. The lock's holder must not call this: it unlocks."""
    try:
        descriptor = os.open(home / _NAME, os.O_RDONLY)
    except OSError:
        return None
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except (BlockingIOError, PermissionError):
        return _holder(descriptor).get("url")
    finally:
        os.close(descriptor)
    return None


def _holder(descriptor: int) -> dict[str, str]:
    try:
        return dict(json.loads(os.pread(descriptor, 4096, 0)))
    except ValueError:  # the holder has not written the file yet
        return {}
