"""Whether this host can run microVMs. `/dev/kvm` alone proves nothing, so a guest must answer."""

import hashlib
import platform
import secrets
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.processes import boot_id, kernel_version
from aenv_core.host.trials import empty_disks, lone_slot
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import MachineSpec, Resources
from aenv_core.model.node import Finding
from aenv_firecracker.assets import Assets, download_missing, find_assets
from aenv_firecracker.settings import FirecrackerSettings
from aenv_firecracker.versions import NEWEST
from aenv_firecracker.vms import Vms

_OLDEST_KERNEL = (5, 19)
_CPU_INFO = Path("/proc/cpuinfo")
_KVM = Path("/dev/kvm")
_USE_KVM = "use bare metal, or a VM with nested virtualization"


def lack_of_kvm() -> Finding | None:
    if platform.machine() not in ("x86_64", "aarch64"):
        return Finding("failure", f"Firecracker does not run on {platform.machine()}")
    flags = set(_CPU_INFO.read_text().partition("\n\n")[0].split())
    if platform.machine() == "x86_64" and not flags & {"vmx", "svm"}:
        return Finding("failure", "the CPU has neither vmx nor svm, so KVM is unusable", _USE_KVM)
    if not _KVM.exists():
        return Finding("failure", "there is no /dev/kvm", f"load KVM's module, or {_USE_KVM}")
    return None


def setup(settings: FirecrackerSettings, host: Host, say: Callable[[str], None]) -> None:
    if lack := lack_of_kvm():
        say(f"Leaving Firecracker out: {lack.message}")
    else:
        download_missing(settings, host, say)


def probe(settings: FirecrackerSettings, host: Host) -> list[Finding]:
    if lack := lack_of_kvm():
        return [lack]
    if kernel_version() < _OLDEST_KERNEL:
        message = f"Linux {platform.release()} cannot clone a file from one mount to another"
        return [Finding("failure", message, "boot Linux 5.19 or newer")]
    try:
        assets = find_assets(settings, host)
    except (AenvError, OSError) as error:
        return [Finding("failure", str(error))]
    try:
        _try_once_per_boot(settings, host, assets)
    except (AenvError, OSError, subprocess.SubprocessError) as error:
        cure = "on a slow host, raise plugins.firecracker.probe_seconds"
        return [Finding("failure", f"a probe guest failed: {error}", cure)]
    findings = [Finding("ok", f"a guest of Firecracker {assets.version} has answered")]
    if assets.version.series > NEWEST.series:
        message = f"Firecracker {assets.version} is newer than any that aenv was checked with"
        findings.append(Finding("warning", message, f"use {NEWEST}"))
    return findings


def _try_once_per_boot(settings: FirecrackerSettings, host: Host, assets: Assets) -> None:
    programs = [program.stat().st_mtime_ns for program in (assets.firecracker, assets.jailer)]
    name = hashlib.sha256(f"{boot_id()} {assets} {programs}".encode()).hexdigest()[:32]
    passed = host.cache / "firecracker" / "passed" / name
    if passed.exists():
        return
    passed.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=passed.parent)))
        host = replace(host, home=home, instance=secrets.token_hex(4))
        stack.callback(Cgroup.of_home(host.instance).remove)
        hasty = settings.model_copy(update={"guest_timeout_seconds": settings.probe_seconds})
        spec = MachineSpec("probe", Resources(1, 128, 1), 16, empty_disks(home), lone_slot(stack))
        vm = Vms(hasty, host, assets).start(spec)
        stack.callback(vm.stop, keep_disk=False)
        vm.control.dial_agent().close()
    passed.touch()
