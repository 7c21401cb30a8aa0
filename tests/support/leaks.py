"""What a home holds on the host, read from the kernel and not from the server."""

import hashlib
import os
import socket
from pathlib import Path

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.mounts import current_mounts
from aenv_core.plugins.vmm_choice import recorded_vmm

_HELPERS = {"blocks", "gate", "holders", "keeper", "relays", "savers", "sizers"}
_SPARE_SLOTS = 64


def home_cgroup(home: Path) -> Cgroup:
    return Cgroup.of_home(hashlib.sha256(os.fsencode(home)).hexdigest()[:8])


def _children(parent: Cgroup, but: set[str]) -> list[str]:
    """A worker's number may follow the name of a helper's group."""
    return [name for name in parent.children() if name.partition("-")[0] not in but]


def init_pids(home: Path) -> list[int]:
    """The PID 1 of each of its sandboxes, as the host numbers them."""
    parent = home_cgroup(home)
    pids = []
    for name in _children(parent, but=_HELPERS):
        child = parent.child(name)
        for pid in _read(f"{child.v1.get('pids', child.v2)}/cgroup.procs").split():
            if _read(f"/proc/{pid}/status").partition("NSpid:")[2].split("\n")[0].endswith("\t1"):
                pids.append(int(pid))
    return pids


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:  # it has just gone
        return ""


def loop_files(home: Path) -> list[str]:
    served = (_read(path) for path in Path("/sys/block").glob("loop*/loop/backing_file"))
    return [file.strip() for file in served if file.startswith(str(home))]


def per_sandbox(home: Path) -> dict[str, int]:
    """Counts that each live sandbox raises by one."""
    counts = {
        "cgroups": len(_children(home_cgroup(home), but=_HELPERS)),
        "disks": len(os.listdir(home / "volume/private")),
    }
    if recorded_vmm(home) == "firecracker":
        # A VM has several records, and reads its disk without a loop device.
        records = {file.stem for file in (home / "firecracker/machines").iterdir()}
        return counts | {"records": len(records)}
    return counts | {
        "loop devices": sum("/private/" in file for file in loop_files(home)),
        "records": len(os.listdir(home / "container/machines")),
    }


def holdings(home: Path) -> dict[str, int]:
    """Counts that come back to what they were, once all sandboxes and snapshots have gone.

    Without a warm pool. The addresses that the network may keep as spares do not count.
    """
    parent = home_cgroup(home)
    groups = (
        parent.child(name)
        for name in _children(parent, but={"blocks", "gate", "holders", "keeper"})
    )
    return per_sandbox(home) | {
        "processes": sum(len(_read(f"{group.freezer}/cgroup.procs").split()) for group in groups),
        "mounts": len(mounts(home)),
        "addresses": max(len(links(home)) - _SPARE_SLOTS, 0),
        "snapshots' files": len(os.listdir(home / "volume/files")),
        "stored blobs": sum(len(names) for _, _, names in os.walk(home / "store")),
    }


def block_servers(home: Path) -> list[int]:
    try:
        return home_cgroup(home).child("blocks").processes()
    except FileNotFoundError:
        return []


def links(home: Path) -> list[str]:
    prefix = "aenv" + hashlib.sha256(os.fsencode(home)).hexdigest()[:8]
    return [name for _, name in socket.if_nameindex() if name.startswith(prefix)]


def mounts(home: Path) -> list[Path]:
    return [mount.point for mount in current_mounts() if mount.point.is_relative_to(home)]


def remains(home: Path) -> list[str | Path]:
    """All that a teardown must remove."""
    cgroup = home_cgroup(home)
    folders = [*cgroup.v1.values(), cgroup.v2]
    existing = [folder for folder in folders if folder and os.path.exists(folder)]
    return [*existing, *loop_files(home), *links(home), *mounts(home)]
