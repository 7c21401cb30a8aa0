"""The conformance suite's rig, on the container backend."""

from aenv_container.plugin import aenv_vmm
from aenv_container.settings import ContainerSettings
from aenv_core.testing import vmm_rig
from aenv_core.testing.vmm_rig import connected, read_to_exit, shell

__all__ = ["connected", "open_rig", "read_to_exit", "shell"]


def open_rig(**settings):
    return vmm_rig.open_rig(aenv_vmm(), ContainerSettings(**settings))
