"""The plugin's hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from aenv_core.hookspecs import hookimpl
from aenv_core.interfaces.provider import Host, Provider

if TYPE_CHECKING:
    from aenv_core.interfaces.vmm import Vmm


@hookimpl
def aenv_vmm() -> Provider[Any, Host, Vmm]:
    from aenv_container.containers import teardown
    from aenv_container.criu.build import setup
    from aenv_container.probe import probe
    from aenv_container.settings import ContainerSettings
    from aenv_container.vmm import open_vmm

    return Provider(
        1,
        ContainerSettings,
        open_vmm,
        probe=probe,
        setup=setup,
        teardown=teardown,
        runs_in_workers=True,
    )
