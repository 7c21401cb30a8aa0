"""Starts containers, and finds them again after a restart."""

import asyncio
import logging
import os
import shutil
from collections.abc import AsyncIterator, Collection
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path

from pydantic import BaseModel, ValidationError

from aenv_container.cores import Cores
from aenv_container.launch import Launcher
from aenv_container.machine import Container
from aenv_container.seccomp import compile_filter
from aenv_container.settings import ContainerSettings
from aenv_container.shared_disks import SharedDisks
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.links import plug_veth
from aenv_core.host.loop import attach_loop, reopen_loop
from aenv_core.host.processes import ProcessIdentity, identify, open_process
from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.provider import Host
from aenv_core.interfaces.vmm import Machine
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import Capabilities, MachineSpec

_CGROUP_PREFIX = "container-"
_UPKEEP_SECONDS = 0.5

logger = logging.getLogger(__name__)


class _Record(BaseModel):
    """What a later server needs to take a container over."""

    version: int = 1
    init: ProcessIdentity
    cpus: int
    files: dict[str, Path]
    devices: dict[str, Path]


class ContainerVmm:
    def __init__(self, host: Host, tasks: Tasks) -> None:
        self.capabilities = Capabilities("CRIU is not set up")
        self._tasks = tasks
        self._records = _folder(host) / "machines"
        self._records.mkdir(parents=True, exist_ok=True)
        self._launcher = Launcher(_folder(host), host.agent, compile_filter())
        self._parent = Cgroup.of_home(host.instance)
        self._parent.create_parent()
        self._cores = Cores(self._parent.available_cores())
        self.disks = SharedDisks()

    async def start(self, spec: MachineSpec) -> Machine:
        starting = asyncio.ensure_future(asyncio.to_thread(self._start, spec))
        try:
            container = await asyncio.shield(starting)
        except asyncio.CancelledError:
            await self._tasks.finish(_discard(starting))
            raise
        except OSError as error:
            raise AenvError(f"cannot start the sandbox: {error}") from error
        container.watch()
        return container

    def _start(self, spec: MachineSpec) -> Container:
        roles = {"image": spec.disks.image, "template": spec.disks.template}
        files = {role: file for role, file in roles.items() if file}
        with ExitStack() as held:
            devices = {role: self._share(held, file) for role, file in files.items()}
            private = held.enter_context(closing(attach_loop(spec.disks.private, read_only=False)))
            files["private"], devices["private"] = spec.disks.private, private.path
            cgroup = self._own(held, spec.id)
            cgroup.create()
            cgroup.limit(
                cpus=spec.resources.cpus,
                memory_bytes=spec.resources.memory_mb << 20,
                processes=spec.max_processes,
            )
            self._cores.assign(spec.id, cgroup, spec.resources.cpus)
            pid = self._launcher.launch(spec, cgroup, devices)
            pidfd = os.pidfd_open(pid)
            held.callback(os.close, pidfd)
            with open(f"/proc/{pid}/ns/net", "rb", buffering=0) as network:
                plug_veth(spec.network, network.fileno())
            record = _Record(
                init=identify(pid), cpus=spec.resources.cpus, files=files, devices=devices
            )
            (self._records / spec.id).write_text(record.model_dump_json())
            return Container(pidfd, cgroup, private.path, held.pop_all())

    def _share(self, held: ExitStack, file: Path, earlier_device: Path | None = None) -> Path:
        device = self.disks.acquire(file, earlier_device)
        held.callback(self.disks.release, file)
        return device

    def _own(self, held: ExitStack, machine_id: str) -> Cgroup:
        cgroup = self._parent.child(_CGROUP_PREFIX + machine_id)
        held.callback((self._records / machine_id).unlink, missing_ok=True)
        held.callback(cgroup.remove)
        held.callback(self._cores.release, machine_id)
        return cgroup

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        found = await asyncio.to_thread(self._recover, wanted)
        for container in found.values():
            container.watch()
        return dict(found)

    def _recover(self, wanted: Collection[str]) -> dict[str, Container]:
        found = {name: container for name in wanted if (container := self._adopt(name))}
        _remove_containers(self._parent, keep=found)
        for record in self._records.iterdir():
            if record.name not in found:
                record.unlink()
        return found

    def _adopt(self, machine_id: str) -> Container | None:
        try:
            record = _Record.model_validate_json((self._records / machine_id).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if (pidfd := open_process(record.init)) is None:
            return None
        with ExitStack() as held:
            held.callback(os.close, pidfd)
            private = reopen_loop(record.devices["private"], record.files.pop("private"))
            if not private:
                return None
            held.callback(private.close)
            try:
                for role, file in record.files.items():
                    self._share(held, file, record.devices[role])
                cgroup = self._own(held, machine_id)
                self._cores.assign(machine_id, cgroup, record.cpus)
            except OSError as error:
                logger.error("cannot take over container %s: %s", machine_id, error)
                return None
            return Container(pidfd, cgroup, private.path, held.pop_all())

    async def keep_up(self, idle_disk_seconds: float) -> None:
        def upkeep() -> None:
            self._cores.rebalance(_UPKEEP_SECONDS)
            self.disks.close_idle(idle_disk_seconds)

        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            try:
                await asyncio.to_thread(upkeep)
            except OSError as error:
                logger.warning("cannot rebalance the sandboxes' cores: %s", error)


async def _discard(starting: asyncio.Future[Container]) -> None:
    await asyncio.wait([starting])
    if not starting.exception():
        await starting.result().stop()


def _folder(host: Host) -> Path:
    return host.home / "container"


def _remove_containers(parent: Cgroup, keep: Collection[str] = ()) -> None:
    for name in parent.children():
        if name.startswith(_CGROUP_PREFIX) and name.removeprefix(_CGROUP_PREFIX) not in keep:
            parent.child(name).remove()


@asynccontextmanager
async def open_vmm(settings: ContainerSettings, host: Host) -> AsyncIterator[ContainerVmm]:
    tasks = Tasks()
    vmm = await asyncio.to_thread(ContainerVmm, host, tasks)
    tasks.spawn(vmm.keep_up(settings.idle_disk_seconds))
    try:
        yield vmm
    finally:
        await tasks.aclose()
        await asyncio.to_thread(vmm.disks.close_idle, 0)


def teardown(settings: ContainerSettings, host: Host) -> None:
    _remove_containers(Cgroup.of_home(host.instance))
    shutil.rmtree(_folder(host), ignore_errors=True)
