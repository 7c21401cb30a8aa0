"""A microVM's group and mounts. `native/member.c` is the guest's side. All calls block."""

import errno
from ipaddress import IPv4Address

from aenv_core.model.errors import InvalidRequestError, UnsupportedError
from aenv_core.model.group import GROUP_NETWORK, Mount
from aenv_core.model.volume import VolumeDisk
from aenv_firecracker import requests, volumes
from aenv_firecracker.control import InitCall
from aenv_firecracker.vm import Vm

_CAUSED_BY_PATHS = (
    errno.ENOENT,
    errno.ENOTDIR,
    errno.EISDIR,
    errno.ELOOP,
    errno.EROFS,
    errno.EINVAL,
)


def _ask(vm: Vm, **fields: object) -> None:
    text = "".join(f"{key}={value}\0" for key, value in fields.items() if value is not None)
    try:
        vm.control.ask(InitCall.CHANGE_MEMBER, fields=text.encode())
    except OSError as error:
        if error.errno == errno.ENOSYS:
            raise UnsupportedError(
                "a snapshot from an earlier release cannot join a group"
            ) from None
        if error.errno in _CAUSED_BY_PATHS:
            raise InvalidRequestError(str(error)) from error
        raise


def join(vm: Vm, address: IPv4Address, hostname: str) -> None:
    network, netmask = GROUP_NETWORK.network_address, GROUP_NETWORK.netmask
    _ask(vm, address=address, network=network, netmask=netmask, hostname=hostname)
    vm.group_address = address


def mount(vm: Vm, what: Mount, holder: Vm | None) -> None:
    flags = {"read_only": "" if what.read_only else None}
    volume = {"volume": what.volume, "subpath": what.subpath}
    if not holder:
        size = f",size={what.size_bytes}" if what.size_bytes else ""
        _ask(vm, path=what.path, tmpfs=f"mode={what.mode:o}{size}", **flags)
    elif holder is vm:
        _ask(vm, path=what.path, **volume, **flags)
    else:
        _ask(holder, holder=holder.group_address, **volume, **flags)
        _ask(vm, path=what.path, holder=holder.group_address, **flags)


def mount_volume(vm: Vm, disk: VolumeDisk) -> None:
    drive, what = volumes.drive_of(disk), disk.mount
    try:
        vm.jail.send(requests.to_fill_drive(drive))
    except OSError as error:
        if "not found" not in str(error).lower():
            raise
        raise UnsupportedError("a snapshot from an earlier release has no drive for it") from None
    from_end = list(reversed(volumes.SPARE_DRIVES)).index(drive)
    flags = {"read_only": "" if what.read_only else None}
    _ask(vm, path=what.path, volume=what.volume_id, subpath="", drive=from_end, **flags)


def unmount(vm: Vm, path: str) -> None:
    _ask(vm, path=path)
