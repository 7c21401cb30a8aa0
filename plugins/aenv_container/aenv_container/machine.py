"""A running container."""

import asyncio
import select
import signal
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from aenv_container.launch import AGENT_SOCKET
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.mounts import opened_filesystem, sync_filesystem, trim_filesystem
from aenv_core.host.namespaces import entered_network
from aenv_core.model.errors import DiskFullError
from aenv_core.model.machine import Usage

_EXIT_WAIT_MS = 30_000


class Container:
    def __init__(self, pidfd: int, cgroup: Cgroup, private_device: Path, held: ExitStack) -> None:
        """`held` releases all that the container has, `pidfd` included."""
        self._pidfd = pidfd
        self._cgroup = cgroup
        self._private_device = private_device
        self._held = held
        self._ended = asyncio.Event()
        self._stopping: asyncio.Future[OSError | None] | None = None

    def watch(self) -> None:
        asyncio.get_running_loop().add_reader(self._pidfd, self._note_end)

    def _note_end(self) -> None:
        if not self._ended.is_set():
            asyncio.get_running_loop().remove_reader(self._pidfd)
            self._ended.set()

    async def connect(self) -> socket.socket:
        if self._ended.is_set():
            raise ProcessLookupError("the sandbox has ended")
        with entered_network(self._pidfd):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            while True:
                try:
                    connection.connect(f"\0{AGENT_SOCKET}")
                    return connection
                except BlockingIOError:  # guest processes have filled the backlog
                    await asyncio.sleep(0.01)
        except BaseException:
            connection.close()
            raise

    async def wait(self) -> str:
        await self._ended.wait()
        if self._stopping:
            return "it was stopped"
        ran_out = (await self.usage()).oom_kills
        return "it ran out of memory" if ran_out else "its PID 1 was killed from the host"

    async def usage(self) -> Usage:
        return self._cgroup.usage()

    async def has_lost_writes(self) -> bool:
        # ext4 counts a write that its device refused as a warning, and bad metadata as an error.
        folder = Path("/sys/fs/ext4", self._private_device.name)
        with suppress(FileNotFoundError):  # it has just ended
            return any(
                int((folder / f"{kind}_count").read_text()) for kind in ("warning", "errors")
            )
        return False

    async def stop(self, *, keep_disk: bool = False) -> None:
        if not self._stopping:
            self._note_end()
            self._stopping = asyncio.ensure_future(asyncio.to_thread(self._stop, keep_disk))
        failure = await asyncio.shield(self._stopping)
        if failure and keep_disk:
            raise DiskFullError(f"the host cannot store the disk: {failure}") from failure

    def _stop(self, keep_disk: bool) -> OSError | None:
        """Returns what kept the disk from being saved."""
        with self._held:
            try:
                if keep_disk:
                    self._save_disk()
            except OSError as error:
                return error
            finally:
                self._kill()
        return None

    def _save_disk(self) -> None:
        # A mount of our own outlasts the guest's, and tells of failed writes.
        with opened_filesystem("ext4", self._private_device) as root:
            self._kill()
            sync_filesystem(root)
            trim_filesystem(root)

    def _kill(self) -> None:
        """The kernel kills the rest of a pid namespace before its PID 1 counts as ended."""
        with suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)
        exit_of_init = select.poll()
        exit_of_init.register(self._pidfd, select.POLLIN)
        exit_of_init.poll(_EXIT_WAIT_MS)
