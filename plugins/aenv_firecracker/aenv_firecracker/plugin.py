"""The plugin's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl
from aenv_core.interfaces.provider import Host, Provider

if TYPE_CHECKING:
    from aenv_core.interfaces.vmm import Vmm


@hookimpl
def aenv_vmm() -> Provider[Any, Host, Vmm]:
    from aenv_firecracker.probe import probe, setup
    from aenv_firecracker.settings import FirecrackerSettings
    from aenv_firecracker.vmm import open_vmm
    from aenv_firecracker.vms import teardown

    return Provider(
        1,
        FirecrackerSettings,
        open_vmm,
        priority=10,
        probe=probe,
        setup=setup,
        teardown=teardown,
        runs_in_workers=True,
    )
