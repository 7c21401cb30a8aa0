"""Starts containers, and finds them again after a restart. All calls block."""

import logging
import os
import shutil
import socket
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pydantic import BaseModel, ValidationError

from aenv_container import merging
from aenv_container.container import Container
from aenv_container.cores import CoreAllocator
from aenv_container.criu.holders import Holders
from aenv_container.criu.tracking import WriteTracking
from aenv_container.criu.worker import Criu
from aenv_container.guest_network import disable_mptcp, network_of
from aenv_container.kills import KillCounter
from aenv_container.launch import Launcher, give_disks, run_launcher
from aenv_container.layers import read_layers, shared_files
from aenv_container.members import Member, MemberRecord
from aenv_container.peaks import PeakMeter
from aenv_container.private_disks import PrivateDisks
from aenv_container.restoring import ContainerRestorer
from aenv_container.saving import ContainerSaver
from aenv_container.seccomp import compile_filter
from aenv_container.settings import ContainerSettings
from aenv_container.shared_disks import SharedDisks
from aenv_container.sharing import SharedMemory
from aenv_container.volumes import VolumeRecord, Volumes
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.descriptors import closing_fd
from aenv_core.host.links import plug_veth
from aenv_core.host.loop import reopen_loop
from aenv_core.host.processes import ProcessIdentity, identify, open_process
from aenv_core.interfaces.provider import Host
from aenv_core.model.machine import BlankSpec, Disks, MachineSpec, Resources

_CGROUP_PREFIX = "container-"
_SAVERS, _HOLDERS = "savers", "holders"
_SCRATCH = "restoring"
_AGENT_NICENESS = -20  # the agent's commands go back to 0

logger = logging.getLogger(__name__)


class _ContainerRecord(BaseModel):
    """What a later server needs to take a container over."""

    version: int = 1
    init: ProcessIdentity
    cpus: int
    files: dict[str, Path]
    devices: dict[str, Path]
    member: MemberRecord = MemberRecord()
    shared_bytes: int = 0
    volumes: dict[str, VolumeRecord] = {}


class Containers:
    """One home's containers."""

    def __init__(self, host: Host, criu: Criu | None, *, merge_memory: bool) -> None:
        folder, self._agent = _folder(host), host.agent
        self._worker = worker = host.worker
        self._records, self._scratch = folder / "machines", folder / worker.named(_SCRATCH)
        for own in (self._records, self._scratch):
            own.mkdir(0o700, parents=True, exist_ok=True)
        self._parent = Cgroup.of_home(host.instance)
        self._parent.create_parent()
        self._parent.favour(is_favoured=False)  # as `FavouredGroups` may have left it in a crash
        savers = self._parent.child(worker.named(_SAVERS))
        self._launcher = Launcher(folder, host.agent, compile_filter(), savers, merge=merge_memory)
        self._saver = ContainerSaver(criu, self._launcher, savers, folder / "saving")
        self._private_disks = private = PrivateDisks()
        holders = self._parent.child(_HOLDERS)
        self.holders = Holders(self._launcher, holders, self._scratch)
        self._restorer = ContainerRestorer(
            criu, self._launcher, savers, private, self._cgroup, self.holders
        )
        self.cores = CoreAllocator(self._parent.available_cores(), worker)
        self.disks = SharedDisks(worker)
        if worker.is_main:
            (merging.join if merge_memory else merging.leave)(host)

    def start(self, spec: MachineSpec) -> Container:
        files = shared_files(spec.disks.image, spec.disks.template, spec.disks.below_image)
        with ExitStack() as held, ExitStack() as cleanup:
            share = self.disks.device_of
            devices = {role: held.enter_context(share(file)) for role, file in files.items()}
            private = held.enter_context(self._private_disks.device_of(spec.disks.private))
            files["private"], devices["private"] = spec.disks.private, private
            cgroup = self._add_cleanup(cleanup, spec.id)
            cgroup.create(favoured=True)  # or a start on a busy host would have one sandbox's share
            tracking, shared = held.enter_context(closing(WriteTracking())), 0
            (volumes := self._volumes(held)).open(spec.volumes)
            if spec.memory:
                set_limits = partial(self._set_limits, spec, cgroup)
                every = devices | volumes.devices
                pid, shared = self._restorer.restore(spec, every, held, set_limits, tracking)
            else:
                pid = self._boot(spec, cgroup, devices)
            pidfd = _end_start(pid, cgroup, held)
            record = _ContainerRecord(
                init=identify(pid),
                cpus=spec.resources.cores,
                files=files,
                devices=devices,
                shared_bytes=shared,
                volumes=volumes.records,
            )
            if spec.membership:
                record.member = MemberRecord(**vars(spec.membership))
            (self._records / spec.id).write_text(record.model_dump_json())
            return self._container(
                spec.id, record, pidfd, tracking, held, cleanup, volumes, is_new=True
            )

    def _volumes(self, held: ExitStack) -> Volumes:
        return Volumes(self.disks, self._private_disks, held)

    def start_blank(self, spec: BlankSpec) -> Container:
        """A blank gets its record with its disks, since no later server wants it before that."""
        with ExitStack() as held, ExitStack() as cleanup:
            devices = {"private": held.enter_context(self._private_disks.device_of(spec.private))}
            cgroup = self._add_cleanup(cleanup, spec.id)
            cgroup.create(favoured=True)
            ours, theirs = socket.socketpair()
            cleanup.enter_context(held.enter_context(ours))
            with theirs:
                pid = self._boot(spec, cgroup, devices, {"blank": theirs.fileno()})
            pidfd, files = _end_start(pid, cgroup, held), {"private": spec.private}
            record = _ContainerRecord(
                init=identify(pid), cpus=spec.resources.cores, files=files, devices=devices
            )
            tracking = held.enter_context(closing(WriteTracking()))
            blank = self._container(spec.id, record, pidfd, tracking, held, cleanup, is_new=True)
        return replace(blank, give_disks=partial(self._give_disks, blank, record, ours))

    def _give_disks(
        self,
        blank: Container,
        record: _ContainerRecord,
        launcher: socket.socket,
        files: Mapping[str, Path],
    ) -> None:
        share = self.disks.device_of
        devices = {role: blank.handles.enter_context(share(file)) for role, file in files.items()}
        blank.cgroup.favour()
        give_disks(launcher, devices, blank.volumes.for_blank)
        blank.cgroup.favour(is_favoured=False)
        record.files.update(files)
        record.devices.update(devices)
        (self._records / blank.id).write_text(record.model_dump_json())

    def _boot(
        self,
        spec: MachineSpec | BlankSpec,
        cgroup: Cgroup,
        devices: Mapping[str, Path],
        descriptors: Mapping[str, int] | None = None,
    ) -> int:
        cgroup.limit_memory(spec.resources.memory_mb << 20)
        self._set_limits(spec, cgroup)
        pid = run_launcher(self._launcher.to_boot(spec, cgroup, devices), descriptors=descriptors)
        with network_of(pid) as network:
            plug_veth(spec.network, network)
            disable_mptcp(network)
        return pid

    def _set_limits(self, spec: MachineSpec | BlankSpec, cgroup: Cgroup) -> None:
        cgroup.limit(cpus=spec.resources.cpus, processes=spec.max_processes)
        self.cores.assign(spec.id, cgroup, spec.resources.cores)

    def _container(
        self,
        name: str,
        record: _ContainerRecord,
        pidfd: int,
        tracking: WriteTracking,
        held: ExitStack,
        cleanup: ExitStack,
        volumes: Volumes | None = None,
        *,
        is_new: bool = False,
    ) -> Container:
        disk, device = record.files["private"], record.devices["private"]
        pid, cgroup = record.init.pid, self._cgroup(name)
        shared = SharedMemory(cgroup, record.shared_bytes)
        peaks = held.enter_context(closing(PeakMeter(cgroup, shared.estimate, is_new=is_new)))
        kills = held.enter_context(closing(KillCounter(cgroup)))
        resize = partial(self._resize, name, record)
        volumes = volumes or self._volumes(held)
        record.volumes = volumes.records  # so that a later mount is in the record

        def check_restore(saved_disk: Path, memory: Mapping[str, Path]) -> None:
            disks = Disks(record.files["image"], record.files.get("template"), disk)
            with volumes.for_restore_check(saved_disk) as volume_devices:
                parts = disks, record.devices | volume_devices, record.member
                self._restorer.check_restore(name, pid, *parts, saved_disk, memory)

        write = partial(self._write_record, name, record)
        return Container(
            name,
            pid,
            pidfd,
            cgroup,
            disk,
            device,
            self._saver,
            tracking,
            shared,
            peaks,
            kills,
            resize,
            partial(self.cores.favour, name),
            partial(read_layers, self._agent, record.devices),
            check_restore,
            Member(record.member, pid, pidfd, self._launcher, self._private_disks, write),
            volumes,
            held.pop_all(),
            cleanup.pop_all(),
        )

    def _write_record(self, name: str, record: _ContainerRecord) -> None:
        draft = self._records / f"{name}.draft"
        draft.write_text(record.model_dump_json())
        draft.replace(self._records / name)

    def _resize(self, name: str, record: _ContainerRecord, resources: Resources) -> None:
        record.cpus = resources.cores
        self._write_record(name, record)
        cgroup = self._cgroup(name)
        # A restore may have raised the limit.
        cgroup.limit_memory(max(resources.memory_mb << 20, cgroup.memory_limit()))
        cgroup.limit_cpus(resources.cpus)
        self.cores.reassign(name, cgroup, resources.cores)

    def _cgroup(self, machine_id: str) -> Cgroup:
        return self._parent.child(_CGROUP_PREFIX + machine_id)

    def _add_cleanup(self, cleanup: ExitStack, machine_id: str) -> Cgroup:
        """Have `cleanup` remove the container's cgroup, record and cores. Returns the cgroup."""
        cgroup = self._cgroup(machine_id)
        cleanup.callback((self._records / machine_id).unlink, missing_ok=True)
        cleanup.callback(cgroup.remove)
        cleanup.callback(self.cores.release, machine_id)
        return cgroup

    def release_idle(self, disk_seconds: float) -> None:
        self.disks.close_idle(disk_seconds)
        self.holders.end_unneeded()

    def close(self) -> None:
        """The containers keep running."""
        self.disks.close_idle(0)
        self.holders.end_unneeded(everything=True)

    def recover(
        self, wanted: Collection[str], is_own: Callable[[str], bool] = bool
    ) -> dict[str, Container]:
        """The main worker is the first to run, so it clears up after all earlier workers."""
        is_main = self._worker.is_main
        self._saver.recover(self._cgroup, is_own, _all_savers(self._parent) if is_main else ())
        found = {name: container for name in wanted if (container := self._adopt(name))}
        self._parent.remove_children(_CGROUP_PREFIX, found, is_own)
        for record in self._records.iterdir():
            if record.name not in found and is_own(record.name):
                record.unlink()
        for images in self._scratch.parent.glob(f"{self._scratch.name}{'*' if is_main else ''}/*"):
            shutil.rmtree(images)
        return found

    def _adopt(self, machine_id: str) -> Container | None:
        try:
            record = _ContainerRecord.model_validate_json((self._records / machine_id).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if (pidfd := open_process(record.init)) is None:
            return None
        with ExitStack() as held, ExitStack() as cleanup:
            held.callback(os.close, pidfd)
            private = reopen_loop(record.devices["private"], record.files["private"])
            if not private:
                return None
            held.enter_context(self._private_disks.device_of(record.files["private"], private))
            try:
                for role in record.files.keys() - {"private"}:
                    held.enter_context(
                        self.disks.device_of(record.files[role], record.devices[role])
                    )
                (volumes := self._volumes(held)).take_over(record.volumes)
                self.cores.assign(machine_id, self._add_cleanup(cleanup, machine_id), record.cpus)
                disable_mptcp(pidfd)
            except OSError as error:
                logger.error("cannot take over container %s: %s", machine_id, error)
                return None
            tracking = held.enter_context(closing(WriteTracking()))
            return self._container(machine_id, record, pidfd, tracking, held, cleanup, volumes)


def _end_start(pid: int, cgroup: Cgroup, held: ExitStack) -> int:
    """Give a new guest its usual share of the CPU. Returns its pidfd."""
    pidfd = held.enter_context(closing_fd(os.pidfd_open(pid)))
    cgroup.favour(is_favoured=False)
    with suppress(PermissionError):  # the server may lack CAP_SYS_NICE
        os.setpriority(os.PRIO_PROCESS, pid, _AGENT_NICENESS)
    return pidfd


def _folder(host: Host) -> Path:
    return host.home / "container"


def _all_savers(parent: Cgroup) -> list[Cgroup]:
    return [parent.child(name) for name in parent.children() if name.startswith(_SAVERS)]


def teardown(settings: ContainerSettings, host: Host) -> None:
    parent = Cgroup.of_home(host.instance)
    for savers in _all_savers(parent):
        savers.remove()  # a process cannot end while CRIU holds it
    parent.remove_children(_CGROUP_PREFIX)
    parent.child(_HOLDERS).remove()
    merging.leave(host)
    shutil.rmtree(_folder(host), ignore_errors=True)
