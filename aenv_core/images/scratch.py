"""Private working folders, which several processes may make and sweep at once.

A folder's owner holds a lock on it, so a folder that can be locked was left by a crash.
"""

import asyncio
import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from itertools import repeat
from pathlib import Path

from aenv_core.host.descriptors import closing_fd
from aenv_core.host.retries import retry
from aenv_core.host.syscalls import suppress_errno
from aenv_core.host.tasks import to_completion
from aenv_core.images.programs import run_program

LOCK_POLL_SECONDS = 0.1


@contextlib.contextmanager
def locked_blocking(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Locks a folder. Without `wait`, raises BlockingIOError if the folder is locked."""
    with closing_fd(os.open(folder, os.O_RDONLY)) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[None]:
    """Locks a folder that others may hold for long. Polls, so that the wait can be cancelled."""
    with contextlib.ExitStack() as stack:

        async def lock() -> None:
            stack.enter_context(locked_blocking(folder, wait=False))

        await retry(lock, repeat(LOCK_POLL_SECONDS), lambda e: isinstance(e, BlockingIOError))
        yield


async def remove_tree(folder: Path) -> None:
    # Unlike shutil.rmtree, rm copes with any depth and takes no time from the interpreter.
    result = await to_completion(run_program("rm", "-rf", "--one-file-system", "--", folder))
    result.check("remove a working folder")


@contextlib.asynccontextmanager
async def private_folder(path: Path) -> AsyncIterator[Path]:
    """A working folder in a place that its caller clears after a crash."""
    try:
        await to_completion(asyncio.to_thread(path.mkdir, mode=0o700))
        _clear_inherited_modes(path)
        yield path
    finally:
        await remove_tree(path)


class ScratchFolders:
    def __init__(self, parent: Path) -> None:
        self._parent = parent.absolute()

    @contextlib.asynccontextmanager
    async def folder(self) -> AsyncIterator[Path]:
        with self._claim() as path:
            try:
                yield path
            finally:
                await remove_tree(path)

    @contextlib.contextmanager
    def blocking_folder(self) -> Iterator[Path]:
        with self._claim() as path:
            try:
                yield path
            finally:
                shutil.rmtree(path)

    async def sweep(self) -> None:
        if not self._parent.is_dir():
            return
        with contextlib.ExitStack() as stack:
            abandoned = []
            with locked_blocking(self._parent):
                for path in self._parent.iterdir():
                    with contextlib.suppress(FileNotFoundError, BlockingIOError):
                        stack.enter_context(locked_blocking(path, wait=False))
                        abandoned.append(path)
            for path in abandoned:
                await remove_tree(path)

    @contextlib.contextmanager
    def _claim(self) -> Iterator[Path]:
        self._parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            # Held only for an instant, so that no sweep sees the folder before it is locked.
            with locked_blocking(self._parent):
                path = Path(tempfile.mkdtemp(dir=self._parent))
                stack.enter_context(locked_blocking(path))
            _clear_inherited_modes(path)
            yield path


def _clear_inherited_modes(folder: Path) -> None:
    """Keeps the host's default ACL and set-group-id bit from spreading into an image."""
    with suppress_errno(errno.ENODATA, errno.ENOTSUP):
        os.removexattr(folder, "system.posix_acl_default")
    folder.chmod(0o700)
