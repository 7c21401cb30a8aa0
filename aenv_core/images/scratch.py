"""Private working folders, which several processes may make and sweep at once.

A folder's owner holds a lock on it, so a folder that can be locked was left by a crash.
"""

import asyncio
import contextlib
import fcntl
import os
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from aenv_core.images.programs import run_program, to_completion

LOCK_POLL_SECONDS = 0.05


@contextlib.asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[None]:
    """Excludes other tasks and processes. It polls, so that waiting can be cancelled."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while not _try_lock(descriptor):  # noqa: ASYNC110
            await asyncio.sleep(LOCK_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)


class Scratch:
    def __init__(self, parent: Path) -> None:
        self._parent = parent

    @contextlib.asynccontextmanager
    async def folder(self) -> AsyncIterator[Path]:
        self._parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        async with contextlib.AsyncExitStack() as stack:
            async with locked(self._parent):
                path = Path(tempfile.mkdtemp(dir=self._parent))
                await stack.enter_async_context(locked(path))
                stack.push_async_callback(_remove, path)
                _disinherit(path)
            yield path

    async def sweep(self) -> None:
        if not self._parent.is_dir():
            return
        with contextlib.ExitStack() as stack:
            abandoned = []
            async with locked(self._parent):
                for path in self._parent.iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        descriptor = os.open(path, os.O_RDONLY)
                        stack.callback(os.close, descriptor)
                        if _try_lock(descriptor):
                            abandoned.append(path)
            for path in abandoned:
                await _remove(path)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _disinherit(folder: Path) -> None:
    """Keeps the host's default ACL and set-group-id bit from spreading into an image."""
    if "system.posix_acl_default" in os.listxattr(folder):
        os.removexattr(folder, "system.posix_acl_default")
    folder.chmod(0o700)


async def _remove(folder: Path) -> None:
    # Unlike shutil.rmtree, rm copes with any depth and takes no time from the interpreter.
    outcome = await to_completion(run_program("rm", "-rf", "--one-file-system", "--", folder))
    outcome.check("remove a working folder")
