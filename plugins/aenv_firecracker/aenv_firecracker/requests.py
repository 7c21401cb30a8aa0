"""Every request that we send to Firecracker. Each `to_` function is checked against its API."""

import platform
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from aenv_core.model.machine import MachineSpec
from aenv_firecracker import cpuid, volumes
from aenv_firecracker.versions import Version

# Names in the jail. Snapshots hold some of them, so the names never change.
API_SOCKET, VSOCK = "api.sock", "vsock.sock"
KERNEL, INITRAMFS = "kernel", "initramfs"
IMAGE, TEMPLATE, PRIVATE = "image", "template", "private"
STATE, PAGES, NEXT_PAGES = "state", "pages", "next-pages"
MAX_IMAGE_DISKS = 7
"""Each drive takes an interrupt line, of which x86 has 19 for all of a microVM's devices."""

# ACPI stays on, since Debian's kernels take no virtio devices from the command line. Huge pages in
# the guest would make each clone copy 2 MiB where it writes a byte.
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet reboot=k panic=-1 pci=off nowatchdog audit=0 cryptomgr.notests "
    "swiotlb=noforce transparent_hugepage=madvise loop.max_loop=0"
)
_X86_ARGUMENTS = "i8042.noaux i8042.nomux i8042.dumbkbd"
_GUEST_CID = 3


class Request(NamedTuple):
    method: str
    path: str
    body: Mapping[str, object] | None = None


def below_image(spec: MachineSpec) -> dict[str, Path]:
    """The image's other disks by name, from the top down. They follow the private disk."""
    return {f"{IMAGE}{depth}": disk for depth, disk in enumerate(spec.disks.below_image, 1)}


def to_boot(
    spec: MachineSpec, version: Version, for_init: list[str], *, tracked: bool, reporting: bool
) -> list[Request]:
    is_x86 = platform.machine() == "x86_64"
    own = [_X86_ARGUMENTS] if is_x86 else []
    cpu = [Request("PUT", "/cpu-config", {"cpuid_modifiers": cpuid.modifiers()})] if is_x86 else []
    source = {"kernel_image_path": KERNEL, "initrd_path": INITRAMFS}
    source["boot_args"] = " ".join([_KERNEL_ARGUMENTS, *own, *for_init])
    size = {"vcpu_count": spec.resources.cores, "mem_size_mib": spec.resources.memory_mb}
    balloon = {"amount_mib": 0, "deflate_on_oom": True}
    if reporting and version.reports_free_pages:
        balloon["free_page_reporting"] = True
    link = {"iface_id": "eth0", "host_dev_name": spec.network.link_name}
    drives = [IMAGE, TEMPLATE, PRIVATE] if spec.disks.template else [IMAGE, PRIVATE]
    return [
        Request("PUT", "/machine-config", size | {"track_dirty_pages": tracked}),
        *cpu,
        Request("PUT", "/boot-source", source),
        *map(_drive, [*drives, *below_image(spec)]),
        Request("PUT", "/network-interfaces/eth0", link),
        *map(_spare_drive, volumes.SPARE_DRIVES),
        Request("PUT", "/vsock", {"guest_cid": _GUEST_CID, "uds_path": VSOCK}),
        Request("PUT", "/balloon", balloon),
        Request("PUT", "/actions", {"action_type": "InstanceStart"}),
    ]


def _drive(name: str) -> Request:
    body = {"drive_id": name, "path_on_host": name, "is_root_device": False}
    return Request("PUT", f"/drives/{name}", body | {"is_read_only": name != PRIVATE})


def _spare_drive(name: str) -> Request:
    body = {"drive_id": name, "path_on_host": volumes.EMPTY, "is_root_device": False}
    return Request("PUT", f"/drives/{name}", body | {"is_read_only": volumes.SPARE_DRIVES[name]})


def to_fill_drive(drive: str) -> Request:
    return Request("PATCH", f"/drives/{drive}", {"drive_id": drive, "path_on_host": drive})


def to_restore(version: Version, *, tracked: bool) -> Request:
    memory = {"backend_type": "File", "backend_path": PAGES}
    body = {"snapshot_path": STATE, "mem_backend": memory, "resume_vm": True}
    return Request("PUT", "/snapshot/load", body | {version.tracking_field: tracked})


def to_save(*, diff: bool) -> Request:
    body = {"snapshot_path": STATE, "mem_file_path": NEXT_PAGES}
    return Request("PUT", "/snapshot/create", body | {"snapshot_type": "Diff" if diff else "Full"})


def to_pause() -> Request:
    return Request("PATCH", "/vm", {"state": "Paused"})


def to_resume() -> Request:
    return Request("PATCH", "/vm", {"state": "Resumed"})


def to_size_balloon(size_mb: int) -> Request:
    return Request("PATCH", "/balloon", {"amount_mib": size_mb})


def to_describe() -> Request:
    return Request("GET", "/")
