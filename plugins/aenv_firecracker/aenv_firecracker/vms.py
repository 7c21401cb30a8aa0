"""Starts microVMs, and finds them again after a restart. All calls block."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.processes import open_process
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError, UnsupportedError
from aenv_core.model.machine import HOSTNAME, MachineSpec, Resources
from aenv_firecracker import cpuid, requests
from aenv_firecracker.assets import Assets
from aenv_firecracker.balloon import CAN_RECLAIM
from aenv_firecracker.control import InitCall
from aenv_firecracker.host_profile import HostProfile
from aenv_firecracker.jail import Jail, launch, link_arguments
from aenv_firecracker.memory import read_state
from aenv_firecracker.settings import FirecrackerSettings
from aenv_firecracker.vm import Vm, VmRecord, memory_limit
from aenv_firecracker.vm_log import VmLog

_CGROUP_PREFIX = "firecracker-"
_SUFFIXES = (".json", ".journal", ".saved")
_MAX_CPUS, _MIN_MEMORY_MB = 32, 128
_SPARE_THREADS = 32
_CLOCK_ERROR_SECONDS = 0.5

logger = logging.getLogger(__name__)


class Vms:
    def __init__(self, settings: FirecrackerSettings, host: Host, assets: Assets) -> None:
        self._settings = settings
        self._assets = assets
        self._records, self._stage = _folder(host) / "machines", _folder(host) / "jail"
        for own in (self._records, self._stage):
            own.mkdir(0o700, parents=True, exist_ok=True)
        self._parent = Cgroup.of_home(host.instance)
        self._parent.create_parent()
        self._parent.favour(is_favoured=False)  # as `FavouredGroups` may have left it in a crash
        self.profile = HostProfile.of_this_host(assets.version)
        chosen = settings.kernel_arguments, settings.free_page_reporting, cpuid.HIDDEN
        made_of = repr((self.profile, assets.boot.name, chosen)).encode()
        self.state_format = f"firecracker-{hashlib.sha256(made_of).hexdigest()[:16]}"
        """The format of a VM that boots now. It depends on CPU, Firecracker, agent and kernels."""

    def start(self, spec: MachineSpec) -> Vm:
        _require_possible(spec.resources)
        state, state_format, saved_on = None, self.state_format, self.profile
        files = {name: self._assets.boot / name for name in (requests.KERNEL, requests.INITRAMFS)}
        if spec.memory:
            saved_on, state_format, state = read_state(spec.memory, spec.resources.memory_mb)
            saved_on.require_restorable_on(self.profile)
            self._require_mappable(spec.memory[requests.PAGES])
            files = {requests.PAGES: spec.memory[requests.PAGES]}
        is_build = not spec.disks.template
        tracked = not is_build and self._assets.version.makes_diffs_of(spec.resources.memory_mb)
        with ExitStack() as cleanup:
            cgroup = self._add_cleanup(cleanup, spec.id)
            record = VmRecord(
                jail=self._launch(spec, cgroup, files),
                origin=self.profile,
                state_format=state_format,
                disk=spec.disks.private,
                link_name=spec.network.link_name,
                memory_mb=spec.resources.memory_mb,
                is_tracked=tracked,
                is_restored=state is not None,
            )
            vm = self._vm(spec.id, record, os.pidfd_open(record.jail.warden.pid), cleanup)
        try:
            self._run(vm, spec, state, tracked)
            cgroup.favour(is_favoured=False)
            if spec.resources.cpus % 1:  # the devices get no CPU of their own, or the guest would
                cgroup.limit_cpus(spec.resources.cpus)
            (self._records / f"{spec.id}.json").write_text(record.model_dump_json())
        except BaseException as error:
            failure = _explained(vm, error, saved_on.kernel_hint(self.profile))
            vm.stop(keep_disk=False)
            raise failure from error.__cause__
        return vm

    def _require_mappable(self, pages: Path) -> None:
        if not self._assets.version.maps_devices and pages.is_block_device():
            raise UnsupportedError(
                f"its memory is on the block device {pages}, and Firecracker takes only a file "
                "from 1.14 on: use block storage that serves memory as a file"
            )

    def _launch(self, spec: MachineSpec, cgroup: Cgroup, files: Mapping[str, Path]) -> Jail:
        size, disks = spec.resources, spec.disks
        cgroup.create(favoured=True)  # or a start on a busy host would have one sandbox's share
        cgroup.limit_memory(memory_limit(size.memory_mb))
        cgroup.limit(cpus=size.cores + 1, processes=size.cores + _SPARE_THREADS)
        readable = {**files, requests.IMAGE: disks.image, **requests.below_image(spec)}
        if disks.template:
            readable[requests.TEMPLATE] = disks.template
        # This file is beside the disk, where it can be cloned. The jail's mount outlasts its name.
        next_pages = disks.private.with_name(f"{disks.private.name}.pages")
        writable = {requests.PRIVATE: disks.private, requests.NEXT_PAGES: next_pages}
        next_pages.touch(0o600)
        try:
            log = self._records / f"{spec.id}.journal"
            return launch(self._assets, spec, cgroup, self._stage, log, readable, writable)
        finally:
            next_pages.unlink()

    def _run(self, vm: Vm, spec: MachineSpec, state: bytes | None, tracked: bool) -> None:
        version = self._assets.version
        reporting = self._settings.free_page_reporting and CAN_RECLAIM
        if state is None:
            for_init = [f"name={HOSTNAME}", f"processes={spec.max_processes}"]
            for_init += link_arguments(spec.network, in_guest=True)
            for_init += [] if spec.disks.template else ["building=1"]
            for_init += [f"below_image={len(spec.disks.below_image)}"]
            for_init += self._settings.kernel_arguments.split()
            boot = requests.to_boot(spec, version, for_init, tracked=tracked, reporting=reporting)
            vm.jail.send(*boot)
        else:
            vm.jail.add_file(requests.STATE, state)
            vm.jail.send(requests.to_restore(version, tracked=tracked))
        if spec.membership:
            vm.control.ask(InitCall.WAKE_FROZEN, mtu=spec.network.mtu)
            vm.freeze()
            return
        vm.control.ask(InitCall.WAKE, mtu=spec.network.mtu, calls_agent=True)
        if vm.control.last_delay_seconds > _CLOCK_ERROR_SECONDS:  # the time was old when it arrived
            vm.control.ask(InitCall.THAW)

    def _vm(self, machine_id: str, record: VmRecord, pidfd: int, cleanup: ExitStack) -> Vm:
        stem, seconds = self._records / machine_id, self._settings.guest_timeout_seconds
        return Vm(record, stem, self._cgroup(machine_id), pidfd, cleanup.pop_all(), seconds)

    def _cgroup(self, machine_id: str) -> Cgroup:
        return self._parent.child(_CGROUP_PREFIX + machine_id)

    def _add_cleanup(self, cleanup: ExitStack, machine_id: str) -> Cgroup:
        for suffix in _SUFFIXES:
            cleanup.callback((self._records / f"{machine_id}{suffix}").unlink, missing_ok=True)
        cleanup.callback((cgroup := self._cgroup(machine_id)).remove)
        return cgroup

    def recover(
        self, wanted: Collection[str], is_own: Callable[[str], bool] = bool
    ) -> dict[str, Vm]:
        found = {name: vm for name in wanted if (vm := self._adopt(name))}
        self._parent.remove_children(_CGROUP_PREFIX, found, is_own)
        for file in self._records.iterdir():
            if file.stem not in found and is_own(file.stem):
                file.unlink()
        return found

    def _adopt(self, machine_id: str) -> Vm | None:
        path = self._records / f"{machine_id}.json"
        try:
            record = VmRecord.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        if (pidfd := open_process(record.jail.warden)) is None:
            log = VmLog(path.with_suffix(".journal"))
            logger.warning("VM %s has ended: %s", machine_id, log.with_console(log.cause()))
            return None
        # The VM has run on this boot of the host, whether or not its record names the kernel.
        record.origin = replace(record.origin, kernel=self.profile.kernel)
        self._add_cleanup(cleanup := ExitStack(), machine_id)
        vm = self._vm(machine_id, record, pidfd, cleanup)
        try:
            vm.take_over()
        except OSError as error:
            logger.error("cannot take over VM %s: %s", machine_id, error)
            vm.stop(keep_disk=False)
            return None
        return vm


def _require_possible(size: Resources) -> None:
    if size.cpus > _MAX_CPUS or size.memory_mb < _MIN_MEMORY_MB:
        raise UnsupportedError(
            f"a microVM has at most {_MAX_CPUS} CPUs and at least {_MIN_MEMORY_MB} MB, "
            f"not {size.cpus} and {size.memory_mb} MB"
        )


def _explained(vm: Vm, error: BaseException, hint: str) -> BaseException:
    """The error for a failed start, with what the guest's console says."""
    cause = str(error)
    if isinstance(error, ProcessLookupError | ConnectionError):
        vm.jail.kill()
        vm.wait_for_end()
        cause = vm.why_it_ended()
    elif not isinstance(error, TimeoutError) and not (hint and isinstance(error, OSError)):
        return error
    return AenvError(f"the microVM did not start{hint}: {vm.read_log().with_console(cause)}")


def _folder(host: Host) -> Path:
    return host.home / "firecracker"


def teardown(settings: FirecrackerSettings, host: Host) -> None:
    Cgroup.of_home(host.instance).remove_children(_CGROUP_PREFIX)
    shutil.rmtree(_folder(host), ignore_errors=True)
