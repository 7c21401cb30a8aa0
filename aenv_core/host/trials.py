"""Stand-ins for a sandbox's disks and network, on which a VMM's probe can start a real machine."""

import os
import subprocess
from contextlib import ExitStack
from ipaddress import IPv4Interface
from pathlib import Path

from aenv_core.host.namespaces import new_network
from aenv_core.host.programs import SYSTEM_PATH
from aenv_core.model.machine import Disks, NetworkSlot

_GATEWAY, _GUEST = IPv4Interface("192.0.2.1/30"), IPv4Interface("192.0.2.2/30")


def empty_disks(folder: Path) -> Disks:
    """Three disks of 1 MiB each. Blocks, and raises OSError or CalledProcessError."""
    tree = folder / "tree"
    for name in ("upper", "work"):
        (tree / name).mkdir(parents=True)
    disks = Disks(folder / "image", folder / "template", folder / "private")
    for disk in (disks.image, disks.template, disks.private):
        command = ["mke2fs", "-qtext4", "-b4096", "-O^has_journal", f"-d{tree}", str(disk), "1M"]
        subprocess.run(command, env={"PATH": SYSTEM_PATH}, capture_output=True, check=True)
    return disks


def lone_slot(stack: ExitStack) -> NetworkSlot:
    """A slot with no link to the host, which lasts as long as `stack`."""
    namespace = new_network()
    stack.callback(os.close, namespace)
    path = Path(f"/proc/self/fd/{namespace}")
    return NetworkSlot(0, path, _GUEST.ip, "in", _GATEWAY, _GUEST, 1500)
