"""Checks, prepares and cleans up the host for a node, without importing the node's services."""

from collections.abc import Callable
from contextlib import suppress

from aenv_core.host.cgroups import Cgroup, can_measure_cpu_wait
from aenv_core.images.service import probe_images, setup_images
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.model.node import Finding
from aenv_core.network.admin import probe_network, setup_network, teardown_network
from aenv_core.settings.schema import Settings
from aenv_core.snapshots.volume import Volume, probe_volume


def probe_node(settings: Settings, host: Host) -> list[Finding]:
    findings = [
        *probe_volume(host.home, settings.sandboxes.reserved_disk_mb),
        *probe_network(settings, host),
        *probe_images(settings.images, host),
    ]
    with suppress(SetupError):  # the VMM's probe says which controllers are missing
        if not can_measure_cpu_wait():
            message = "waits for the CPU cannot be measured, so a starved episode counts as valid"
            findings.append(Finding("warning", message, "boot with psi=1, and mount cgroup v2"))
    if not host.agent.is_file():
        cure = "reinstall aenv-core, on an x86_64 or aarch64 host"
        findings.append(Finding("failure", f"the agent {host.agent} is missing", cure))
    return findings


def setup_node(settings: Settings, host: Host, say: Callable[[str], None]) -> None:
    setup_network(settings, host, say)
    setup_images(settings.images, host, say)


def teardown_node(settings: Settings, host: Host) -> None:
    Cgroup.of_home(host.instance).remove()
    teardown_network(host)
    Volume(host.home).teardown()
