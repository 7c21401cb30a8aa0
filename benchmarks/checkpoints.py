"""The peer for all that saves memory: `runc checkpoint` and `runc restore`, with our own CRIU."""

import ctypes
import fcntl
import http.client
import os
import shutil
import socket
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Self

from aenv_container.criu.binary import find_criu
from aenv_core.durable import sync
from aenv_core.settings.schema import Settings
from benchmarks.bench import Bench, expect, wait_until
from benchmarks.heap_server import PORT
from benchmarks.loaded import ARGV

# Spares the peer what we skip too: iptables, and saving the cgroups' settings.
_CRIU_OPTIONS = "network-lock=skip\nmanage-cgroups=ignore\n"
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)


def _servers_criu() -> Path:
    """The CRIU of the server, which has this process's variables and no settings file."""
    cache = os.environ.get("AENV_CACHE_PATH") or Settings.model_fields["cache_path"].default
    configured = os.environ.get("AENV_PLUGINS__CONTAINER__CRIU")
    return find_criu(Path(cache), Path(configured).absolute() if configured else None)


@contextmanager
def _tmpfs_on_run() -> Iterator[list[str]]:
    """A command prefix that gives CRIU a /run, so that it caches its probe of the kernel."""
    command = ["unshare", "--mount", "sh", "-ec", "mount -t tmpfs run /run; echo ready; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        expect(holder.stdout and holder.stdout.readline(), b"ready\n")
        yield ["nsenter", "--mount", f"--target={holder.pid}"]


def _join_network(namespace: int) -> None:
    if _libc.setns(namespace, _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _socket_beside(pid: int) -> socket.socket:
    """A socket in the container's own network, so that the peer pays for no link and no proxy."""
    with open("/proc/thread-self/ns/net") as ours, open(f"/proc/{pid}/ns/net") as theirs:
        _join_network(theirs.fileno())
        try:
            return socket.socket()
        finally:
            _join_network(ours.fileno())


class LoadedPeer:
    """The loaded workload in one container, its latest checkpoint, and copies made from that."""

    def __init__(self, bench: Bench) -> None:
        self._runc = bench.runc
        self._folder = Path(tempfile.mkdtemp(dir=bench.folder))
        # From 1.2 on, runc ignores `--criu`, and looks only on the PATH.
        (self._folder / "criu").symlink_to(_servers_criu())
        self._env = os.environ | {"PATH": f"{self._folder}:{os.environ.get('PATH', os.defpath)}"}
        self._images = self._folder / "images"
        options = self._folder / "criu.conf"
        options.write_text(_CRIU_OPTIONS)
        self._bundle = self._runc.bundle(ARGV, {"org.criu.config": str(options)})
        self._names: list[str] = []
        self._state = ""

    def __enter__(self) -> Self:
        def answers() -> bool:
            with suppress(ConnectionRefusedError):
                self._state = self._ask(pid)
            return bool(self._state)

        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder)
            self._prefix = stack.enter_context(_tmpfs_on_run())
            stack.callback(self.delete)
            pid = self._start(self._runc.new_name(), "run")
            wait_until(answers)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _call(self, *arguments: str | Path) -> None:
        self._runc.call(*arguments, prefix=self._prefix, env=self._env)

    def _start(self, name: str, *how: str | Path) -> int:
        self._names.append(name)
        pid_file = self._folder / f"{name}.pid"
        options = ("--detach", "--bundle", self._bundle, "--pid-file", pid_file)
        self._call(*how, *options, name)
        return int(pid_file.read_text())

    def _ask(self, pid: int) -> str:
        with closing(http.client.HTTPConnection("127.0.0.1", PORT)) as connection:
            connection.sock = _socket_beside(pid)
            # runc restores an empty network, whose loopback is down.
            fcntl.ioctl(connection.sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            connection.sock.settimeout(60)
            connection.sock.connect(("127.0.0.1", PORT))
            connection.request("GET", "/state")
            return connection.getresponse().read().decode()

    def checkpoint(self, *, leave_running: bool = False) -> None:
        paths = ("--image-path", self._images, "--work-path", self._folder / "work")
        leave = f"--leave-running={leave_running}"
        self._call("checkpoint", *paths, leave, self._names[0])
        if not leave_running:
            del self._names[0]

    def sync(self) -> None:
        """Sync all the checkpoint's files at once, so that they share the journal's commits."""
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(sync, [*self._images.iterdir(), self._images]))

    def restore(self) -> None:
        """Restore a copy and wait for its reply. The files are in the page cache, as aenv's are."""
        name = self._runc.new_name()
        paths = ("--image-path", self._images, "--work-path", self._folder / name)
        expect(self._ask(self._start(name, "restore", *paths)), self._state)

    def delete(self, keep: int = 0) -> None:
        while len(self._names) > keep:
            self._call("delete", "--force", self._names.pop())

    def discard_checkpoint(self) -> None:
        """Delete the checkpoint, so that the next checkpoint does not pay for overwriting it."""
        shutil.rmtree(self._images)
