"""Restores a guest into new disks, cgroups, ids and network."""

import logging
import os
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from aenv_container.criu import datagrams, sqlite, worker
from aenv_container.criu.holders import Share
from aenv_container.criu.images import mapped_ids, take_out_ids
from aenv_container.criu.obstacles import errors
from aenv_container.criu.pack import PackIndex, unpack
from aenv_container.criu.tracking import WriteTracking
from aenv_container.criu.worker import Criu, CriuError
from aenv_container.guest_network import disable_mptcp, network_of
from aenv_container.launch import Launcher, host_mounts, id_map
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_fd
from aenv_core.host.links import add_group_address, plug_veth
from aenv_core.host.mounts import mount_detached
from aenv_core.host.namespaces import entered_network
from aenv_core.host.packets import PacketLock
from aenv_core.host.processes import kernel_version
from aenv_core.model.errors import AenvError, UnsupportedError
from aenv_core.model.machine import MachineSpec

_LOGGED_ERRORS = 10
_REUSES_HUGE_PAGES = (6, 15)
"""An older Linux copies each part of an inherited huge page that is written, even if unshared."""

logger = logging.getLogger(__name__)


class RestoreError(AenvError):
    def __init__(self, pid: int, cause: str) -> None:
        """`pid` is the process at fault, as the guest numbers it, or 0."""
        whose = f"in process {pid}, " if pid else ""
        super().__init__(f"cannot restore the sandbox: {whose}{cause}")
        self.pid, self.cause = pid, cause


def restore(
    criu: Criu,
    launcher: Launcher,
    spec: MachineSpec,
    index: PackIndex,
    cgroup: Cgroup,
    devices: Mapping[str, Path],
    volume_devices: Mapping[str, Path],
    confine: Callable[[], None],
    tracking: WriteTracking,
    share: Share | None,
) -> int:
    """Blocks until the guest runs, and returns its pid. `confine` is called just before that."""
    options = [
        (worker.ROOT, "/tmp/root"),
        *((worker.EXTERNAL, f"mnt[{at}]:{source}") for at, source in host_mounts(cgroup).items()),
    ]
    guest, lock = 0, None
    seconds = worker.seconds_for(index.size) + len(index.sizes("core-")) * worker.SECONDS_PER_THREAD

    def on_step(name: str, pid: int) -> None:
        nonlocal guest, lock
        if name == "setup-namespaces":
            guest = pid
            with network_of(pid) as network:
                # Or a loopback connection's first end would be reset while the other is missing.
                if index.has_tcp:
                    lock = PacketLock(network, worker.PACKET_MARK)
                    stack.callback(lock.release)
                _prepare_network(spec, network)
        elif name == "network-unlock" and lock:
            lock.release()
        elif name == "pre-resume":
            with network_of(guest) as network:
                member = spec.membership.address if spec.membership else None
                datagrams.deliver(scratch, network, spec.network.guest.ip, member)
            sqlite.correct_records(cgroup, scratch)
            confine()

    with ExitStack() as stack:
        if index.area_bytes and not criu.has_patches:
            raise UnsupportedError(
                "the memory was saved by aenv's own build of CRIU: unset plugins.container.criu"
            )
        pages = (f"pages={name}:{spec.memory.get(name)}" for name in index.large)
        arguments = [*launcher.to_boot(spec, cgroup, devices), *pages]
        given = {"trackers": tracking.descriptor()}
        if share:
            scratch, magic, given["holder"] = share.images, share.ids_magic, share.holder
            arguments += [f"images={scratch}", f"holder_seconds={seconds:.0f}"]
            arguments += [f"shared_bytes={index.area_bytes}", f"holders_inode={share.cgroup_inode}"]
        else:
            # A tmpfs that is mounted nowhere on the host is quick to fill, and goes by itself.
            mount = stack.enter_context(closing_fd(mount_detached("tmpfs", Path("images"))))
            scratch, given["images_mount"] = Path(f"/proc/self/fd/{mount}"), mount
            unpack(spec.memory, scratch)
            magic = take_out_ids(scratch)
        given["ids"] = stack.enter_context(closing_fd(os.memfd_create("ids")))
        os.pwrite(given["ids"], mapped_ids(magic, id_map(spec)), 0)
        for number, volume in enumerate(index.volumes):
            arguments.append(f"volume={volume_devices[volume.partition('/')[0]]}:{volume}")
            options.append((worker.EXTERNAL, f"mnt[volume{number}]:/tmp/volumes/{number}"))
        page_size = "huge" if kernel_version() >= _REUSES_HUGE_PAGES else "small"
        arguments.append(f"criu_variable=AENV_LOAD={page_size}")  # unless a holder forks the worker
        try:
            worker.run(criu, arguments, given, worker.RESTORE, options, on_step, seconds)
        except CriuError as error:
            found = errors(str(error))
            words = "; ".join(text for _, text in found[:_LOGGED_ERRORS])
            logger.warning("CRIU did not restore container %s: %s", spec.id, words)
            raise _failure(*found[0]) from error
    tracking.since = index.id
    return guest


def _prepare_network(spec: MachineSpec, network: int) -> None:
    """Set the guest's network namespace up as a boot does."""
    plug_veth(spec.network, network)
    if spec.membership:
        add_group_address(network, spec.network.gateway.ip, spec.membership.address)
    disable_mptcp(network)
    _, first, count = id_map(spec)[0]
    with entered_network(network):
        Path("/proc/sys/net/ipv4/ping_group_range").write_text(f"{first} {first + count - 1}")
        Path("/proc/sys/net/ipv4/ip_unprivileged_port_start").write_text("0")


def _failure(pid: int, cause: str) -> AenvError:
    if re.match(r"cpu: (CPU|FPU) ", cause):
        return UnsupportedError(
            f"the memory was saved on a CPU that this one cannot match: {cause}"
        )
    return RestoreError(pid, cause)
