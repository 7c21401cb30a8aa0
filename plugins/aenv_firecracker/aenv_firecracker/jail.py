"""A jailed Firecracker, as any server process can reach it. All calls block.

Its warden (`native/warden.c`) is the parent process that keeps its exit status and console.
"""

import errno
import os
import signal
import socket
import stat
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from ipaddress import IPv4Interface
from pathlib import Path
from typing import Any, BinaryIO

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_fd, closing_on_failure
from aenv_core.host.links import GATEWAY_MAC, GUEST_MAC
from aenv_core.host.processes import ProcessIdentity, identify, open_process
from aenv_core.host.programs import run_in_new_session
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import MachineSpec, NetworkSlot
from aenv_firecracker import api, volumes
from aenv_firecracker.assets import Assets, native_program
from aenv_firecracker.requests import API_SOCKET, Request

_FIRST_UID, _UIDS = 0x3F00_0000, 1 << 24
_API_SECONDS, _SNAPSHOT_SECONDS = 60, 900


def link_arguments(slot: NetworkSlot, *, in_guest: bool) -> list[str]:
    ends: list[tuple[IPv4Interface, str]] = [(slot.gateway, GATEWAY_MAC), (slot.guest, GUEST_MAC)]
    (own, mac), (peer, peer_mac) = reversed(ends) if in_guest else ends
    ours = [f"address={own.ip}", f"netmask={own.netmask}", f"mac={mac}", f"mtu={slot.mtu}"]
    return [*ours, f"peer={peer.ip}", f"peer_mac={peer_mac}"]


@dataclass(frozen=True)
class Jail:
    warden: ProcessIdentity
    vmm: ProcessIdentity
    uid: int

    @contextmanager
    def _root(self) -> Iterator[int]:
        try:
            root = os.open(f"/proc/{self.vmm.pid}/root", os.O_PATH)
        except FileNotFoundError:
            raise ProcessLookupError("Firecracker has ended") from None
        with closing_fd(root):
            if not self.is_alive():  # so the root may be a later process's
                raise ProcessLookupError("Firecracker has ended")
            yield root

    def is_alive(self) -> bool:
        with suppress(OSError):
            return identify(self.vmm.pid) == self.vmm
        return False

    @contextmanager
    def _entry(self, name: str, kind: int) -> Iterator[str]:
        """A path to the jail's `name`. Firecracker owns the jail, so no symlink is followed."""
        with self._root() as root:
            entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=root)
        with closing_fd(entry):
            if stat.S_IFMT(os.fstat(entry).st_mode) != kind:
                raise OSError(errno.EINVAL, f"the jail's {name} is of the wrong kind")
            yield f"/proc/self/fd/{entry}"

    def open(self, name: str, *, writable: bool = False) -> BinaryIO:
        with self._entry(name, stat.S_IFREG) as path:
            return open(path, "r+b", buffering=0) if writable else open(path, "rb", buffering=0)

    def add_file(self, name: str, content: bytes) -> None:
        with self._root() as root:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=root)
        with open(fd, "wb") as file:
            os.fchown(fd, self.uid, self.uid)
            file.write(content)

    def connect(self, name: str, timeout_seconds: float) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        with closing_on_failure(connection):
            connection.settimeout(timeout_seconds)
            with self._entry(name, stat.S_IFSOCK) as path:
                connection.connect(path)
        return connection

    def send(self, *requests: Request) -> Any:
        is_long = requests[0].path.startswith("/snapshot/")
        connection = self.connect(API_SOCKET, _SNAPSHOT_SECONDS if is_long else _API_SECONDS)
        return api.send(connection, *requests)

    def received_packets(self, link_name: str) -> int:
        """How many packets the guest has received."""
        table = Path(f"/proc/{self.vmm.pid}/net/dev").read_text()
        return int(table.partition(f" {link_name}:")[2].split()[9])

    def kill(self) -> None:
        if (pidfd := open_process(self.vmm)) is not None:
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            os.close(pidfd)


def launch(
    assets: Assets,
    spec: MachineSpec,
    cgroup: Cgroup,
    stage: Path,
    log: Path,
    readable: Mapping[str, Path],
    writable: Mapping[str, Path],
) -> Jail:
    """Start a jailer, which mounts the jail at `stage`. After a failure, kill `cgroup`."""
    uid = _FIRST_UID + int(spec.network.address) % _UIDS  # unique among all homes
    readable = {**readable, **volumes.jail_files(spec, read_only=True)}
    writable = {**writable, **volumes.jail_files(spec, read_only=False)}
    sizes = (file.stat().st_size for file in writable.values())
    largest_file = max(*sizes, spec.resources.memory_mb << 20)
    arguments = [
        str(native_program()),
        *(f"join={file}" for file in cgroup.v1_join_files),
        *([f"cgroup2={cgroup.v2}"] if cgroup.v2 else []),
        *(f"uid={uid}", f"journal={log}", f"socket={API_SOCKET}"),
        *(f"jail={stage}", f"root={assets.firecracker.name}/{spec.id}/root"),
        *(f"tap={spec.network.link_name}", *link_arguments(spec.network, in_guest=False)),
        *(f"read={name}:{path}" for name, path in readable.items()),
        *(f"write={name}:{path}" for name, path in writable.items()),
        *("--", str(assets.jailer), "--id", spec.id, "--uid", str(uid), "--gid", str(uid)),
        *("--exec-file", str(assets.firecracker), "--chroot-base-dir", str(stage)),
        *("--resource-limit", f"fsize={largest_file}"),
        *("--", "--api-sock", API_SOCKET, "--level", "Error"),
    ]
    with spec.network.namespace.open("rb", buffering=0) as network:
        result = run_in_new_session(arguments, stdin=network, env={}, timeout=_SNAPSHOT_SECONDS)
    if not result.stdout:
        words = " ".join(result.stderr.decode(errors="replace").split())
        raise AenvError(f"Firecracker's jailer failed: {words or 'it did not say why'}")
    warden, vmm = (identify(int(pid)) for pid in result.stdout.split())
    (jail := Jail(warden, vmm, uid)).add_file(volumes.EMPTY, b"")
    return jail
