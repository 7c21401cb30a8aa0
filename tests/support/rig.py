"""The conformance suite's rig, on each backend."""

import os
from pathlib import Path

from aenv_container.plugin import aenv_vmm
from aenv_container.settings import ContainerSettings
from aenv_core.settings.sources import Sources
from aenv_core.testing import vmm_rig
from aenv_core.testing.vmm_rig import connected, read_to_exit, shell
from aenv_firecracker import plugin as firecracker
from aenv_firecracker.settings import FirecrackerSettings

__all__ = [
    "connected",
    "firecracker_settings",
    "open_firecracker_rig",
    "open_rig",
    "read_to_exit",
    "shell",
]


def open_rig(**settings):
    return vmm_rig.open_rig(aenv_vmm(), ContainerSettings(**settings))


def firecracker_settings(**changes):
    """The lab names its programs in variables."""
    own = Sources.read(Path(os.devnull)).plugin_settings("firecracker", FirecrackerSettings)
    return own.model_copy(update=changes)


def open_firecracker_rig(**changes):
    return vmm_rig.open_rig(firecracker.aenv_vmm(), firecracker_settings(**changes))
