"""What can be done inside a running sandbox.

Every call raises SandboxNotFoundError once the sandbox has ended, also in mid-stream, and
UnknownUserError for a user that it lacks. A user is `name`, `uid` or either with `:group`.
"""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aenv_core.model.guest import (
    Command,
    Exit,
    FileChange,
    FileInfo,
    Output,
    ProcessInfo,
    TerminalSize,
    TreeEntry,
)


class ProcessReader(Protocol):
    """One reader of a process's output. Closing it leaves the process running."""

    @property
    def pid(self) -> int: ...

    async def read(self) -> Output | Exit:
        """The next event; `Exit` is the last. Safe to cancel.

        The fastest reader sets the pace. One that falls far behind it gets CapacityError.
        """

    def tie_to_reply(self) -> None:
        """Says that the present request's reply will carry the pid, and then each `Output`.

        Send each as one message of the body, before the next `read`. After a crash of the server,
        the next reader then gets exactly what this one's client lacks. Without this, an `Output`
        counts as delivered from the next `read` on.
        """

    def close(self) -> None: ...


class Processes(Protocol):
    """Commands started through aenv. An unknown pid raises NotFoundError."""

    async def start(self, command: Command) -> ProcessReader:
        """Raises InvalidRequestError for a missing working directory or program."""

    async def attach(self, pid: int) -> ProcessReader:
        """Read from now on, or from where a pause or a restart cut the last reader off.

        A process that ended in the last 30 seconds gives its `Exit`.
        """

    async def running(self) -> Sequence[ProcessInfo]: ...

    async def write(self, pid: int, data: bytes) -> None:
        """Write to stdin or the terminal. Raises InvalidRequestError if that is closed."""

    async def close_input(self, pid: int) -> None:
        """Safe to repeat. Raises InvalidRequestError for a terminal."""

    async def signal(self, pid: int, number: int) -> None:
        """Signal that process alone, not its group."""

    async def resize(self, pid: int, size: TerminalSize) -> None: ...


class Download(Protocol):
    @property
    def info(self) -> FileInfo:
        """Of the open file. Files in /proc and /sys misreport their size."""

    def __aiter__(self) -> AsyncIterator[bytes]: ...


class Watch(Protocol):
    async def read(self) -> Sequence[FileChange]:
        """Wait for changes. Safe to cancel. Raises CapacityError if some were lost."""

    async def poll(self) -> Sequence[FileChange]:
        """Every unread change made before this call, without waiting for more."""


class Files(Protocol):
    """File operations, with root's rights. The user owns what is made, parents included.

    A relative path, or one that starts with `~`, is taken from the user's home. Failures are
    NotFoundError, AlreadyExistsError, PermissionDeniedError, DiskFullError or InvalidRequestError.
    """

    async def stat(self, path: str, user: str | None = None) -> FileInfo: ...

    async def list_dir(self, path: str, depth: int, user: str | None = None) -> Sequence[FileInfo]:
        """Depth first in lexical order, following no symlink but `path` itself."""

    async def make_dir(self, path: str, user: str | None = None) -> FileInfo: ...

    async def move(self, source: str, destination: str, user: str | None = None) -> FileInfo: ...

    async def remove(self, path: str, user: str | None = None) -> None:
        """Recursive. A missing path is no error."""

    async def write(
        self,
        path: str,
        content: AsyncIterable[bytes],
        user: str | None = None,
        xattrs: Mapping[str, bytes] | None = None,
        replace_xattrs: str = "",
    ) -> FileInfo:
        """Replace the content, and the xattrs whose names start with `replace_xattrs`.

        The file keeps its inode. It stays as it was unless all of `content` arrives and fits.
        """

    def read(
        self, path: str, user: str | None = None, offset: int = 0, length: int | None = None
    ) -> AbstractAsyncContextManager[Download]: ...

    def watch(
        self, path: str, user: str | None = None, *, recursive: bool = False
    ) -> AbstractAsyncContextManager[Watch]: ...


class Trees(Protocol):
    """Files and folders with their modes, times and symlinks. Paths and failures are as `Files`."""

    def read(
        self, path: str, user: str | None = None, *, follow: bool = False
    ) -> AsyncGenerator[TreeEntry | bytes]:
        """As the guest tells it, so trust no name. `follow` is for `path` alone."""

    async def write(
        self, path: str, parts: AsyncIterable[TreeEntry | bytes], user: str | None = None
    ) -> None:
        """Replaces files. A folder that exists is merged with, and keeps its mode."""
