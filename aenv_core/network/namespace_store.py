"""Keeps the slots' namespaces alive while no server runs.

A bind mount keeps a namespace alive, but every new mount namespace copies all the host's mounts. So
these bind mounts are in an otherwise empty mount namespace, and only that namespace is mounted on
the host, at the file `pins`.
"""

import contextlib
import ctypes
import errno
import os
import platform
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from aenv_core.host.descriptors import closing_fd
from aenv_core.host.mounts import unmount
from aenv_core.host.namespaces import CLONE_FS, CLONE_NEWNS, setns, unshare
from aenv_core.host.syscalls import checked, libc, suppress_errno, syscall

T = TypeVar("T")

_MS_BIND = 0x1000
_MS_REC = 0x4000
_MS_PRIVATE = 0x40000
_SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}


class NamespaceStore:
    """Network namespaces by name. Every method blocks, and is safe in any thread."""

    def __init__(self, folder: Path) -> None:
        anchor = folder.absolute() / "pins"
        if not _is_mounted(anchor):
            _create(anchor)
        self._namespace = os.open(anchor, os.O_RDONLY)

    def close(self) -> None:
        os.close(self._namespace)

    def names(self) -> list[str]:
        return self._inside(lambda: os.listdir("/"))

    def open(self, names: Iterable[str]) -> dict[str, int]:
        """A new descriptor for each of these namespaces. One that was never bound is removed."""

        def open_each() -> dict[str, int]:
            found = {}
            for name in names:
                if _is_mounted(Path("/", name)):
                    found[name] = os.open(f"/{name}", os.O_RDONLY)
                else:
                    os.unlink(f"/{name}")
            return found

        return self._inside(open_each)

    def add(self, name: str, namespace: int) -> None:
        def bind() -> None:
            Path("/", name).touch()
            _mount(f"self/fd/{namespace}", f"/{name}", None, _MS_BIND)

        self._inside(bind)

    def remove(self, *names: str) -> None:
        def unbind() -> None:
            for name in names:
                _unmount(f"/{name}")
                Path("/", name).unlink(missing_ok=True)

        self._inside(unbind)

    def _inside(self, work: Callable[[], T]) -> T:
        """Run `work` with the store as its root and the host's /proc as its working directory."""

        def enter() -> T:
            with closing_fd(os.open("/proc", os.O_PATH)) as proc:
                unshare(CLONE_FS)
                setns(self._namespace, CLONE_NEWNS)
                os.fchdir(proc)
            return work()

        return _in_own_thread(enter)


def remove_namespace_store(folder: Path) -> None:
    anchor = folder / "pins"
    _unmount(anchor)
    _unmount(folder)
    with contextlib.suppress(FileNotFoundError):
        for file in folder.iterdir():
            file.unlink()
        folder.rmdir()


def _create(anchor: Path) -> None:
    folder = anchor.parent
    remove_namespace_store(folder)
    folder.mkdir(mode=0o700, parents=True)
    anchor.touch()
    # The kernel refuses to bind a mount namespace on a mount that propagates.
    _mount(folder, folder, None, _MS_BIND)
    _mount(None, folder, None, _MS_PRIVATE)
    with closing_fd(_in_own_thread(lambda: _empty_mount_namespace(folder))) as namespace:
        _mount(f"/proc/self/fd/{namespace}", anchor, None, _MS_BIND)


def _empty_mount_namespace(scratch: Path) -> int:
    """Copies of the host's mounts would keep its devices busy, so they are dropped."""
    pivot_root = _SYS_PIVOT_ROOT[platform.machine()]
    unshare(CLONE_FS | CLONE_NEWNS)
    with closing_fd(os.open("/proc/thread-self/ns/mnt", os.O_RDONLY)) as namespace:
        _mount(None, "/", None, _MS_REC | _MS_PRIVATE)
        _mount("aenv-pins", scratch, "tmpfs", 0)
        os.chdir(scratch)
        syscall(pivot_root, "pivot_root", b".", b".")
        unmount(Path())
        return os.dup(namespace)


def _in_own_thread(work: Callable[[], T]) -> T:
    """Run work that changes its thread's root or namespaces, in a thread that then ends."""
    with ThreadPoolExecutor(1, "aenv-pins") as thread:
        return thread.submit(work).result()


def _is_mounted(file: Path) -> bool:
    return file.exists() and file.stat().st_dev != file.parent.stat().st_dev


def _mount(source: Path | str | None, target: Path | str, kind: str | None, flags: int) -> None:
    names = [None if name is None else os.fsencode(name) for name in (source, target, kind)]
    checked(libc().mount(*names, ctypes.c_ulong(flags), None), f"mount {target}")


def _unmount(target: Path | str) -> None:
    with suppress_errno(errno.EINVAL, errno.ENOENT):
        unmount(Path(target))
