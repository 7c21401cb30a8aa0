"""A container as a member of a group: its address, and its mounts. All calls block."""

from collections.abc import Callable
from dataclasses import dataclass
from ipaddress import IPv4Address
from pathlib import Path

from pydantic import BaseModel

from aenv_container.guest_network import gateway_of, network_of
from aenv_container.launch import Launcher, run_launcher
from aenv_container.private_disks import PrivateDisks
from aenv_core.host.links import add_group_address
from aenv_core.host.mounts import current_mounts
from aenv_core.model.errors import AenvError, CannotSaveError, InvalidRequestError
from aenv_core.model.group import Mount

_VOLUMES = "/volumes/"


class MemberRecord(BaseModel):
    address: IPv4Address | None = None
    """None for a container that is in no group."""
    volume_disks: dict[str, Path] = {}


@dataclass(frozen=True)
class Member:
    record: MemberRecord
    pid: int
    pidfd: int
    launcher: Launcher
    disks: PrivateDisks
    write_record: Callable[[], None]

    def join(self, address: IPv4Address, hostname: str) -> None:
        with network_of(self.pid) as network:
            add_group_address(network, gateway_of(self.pid).ip, address)
        self._change(f"hostname={hostname}")
        self.record.address = address
        self.write_record()

    def mount(self, mount: Mount, holder_disk: Path | None) -> None:
        if not (mount.volume and holder_disk):
            size = f",size={mount.size_bytes}" if mount.size_bytes else ""
            self._change(*_options(mount), f"tmpfs=mode={mount.mode:o}{size}")
            return
        with self.disks.device_of(holder_disk) as device:
            self.mount_from(device, mount)
        self.record.volume_disks[mount.volume] = holder_disk
        self.write_record()

    def mount_from(self, device: Path, mount: Mount) -> None:
        volume = f"volume={device}:{mount.volume}/{mount.subpath}"
        self._change(*_options(mount), volume, f"user_namespace=/proc/{self.pid}/ns/user")

    def unmount(self, path: str) -> None:
        self._change(f"path={path}")

    def _change(self, *options: str) -> None:
        try:
            run_launcher([*self.launcher.to_change_guest(), *options], stdin=self.pidfd)
        except AenvError as error:  # such as for a path that the image has as a file
            raise InvalidRequestError(str(error).partition(": ")[2]) from error


def _options(mount: Mount) -> list[str]:
    return [f"path={mount.path}", *(["read_only="] if mount.read_only else [])]


def volume_mounts(pid: int) -> dict[str, str]:
    """By mount point, `NAME/SUBPATH` of each volume that the guest has mounted."""
    found = {}
    for mount in current_mounts(pid):
        if mount.filesystem == "ext4":
            if mount.root.endswith("//deleted"):
                raise CannotSaveError(f"what was mounted at {mount.point} has been deleted")
            found[str(mount.point)] = mount.root.removeprefix(_VOLUMES)
    return found
