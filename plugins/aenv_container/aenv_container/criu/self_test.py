"""Proves that a CRIU works on this kernel, by saving and restoring a real container."""

import hashlib
import os
import secrets
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from aenv_container.containers import Containers
from aenv_container.criu.binary import find_criu, has_patches
from aenv_container.criu.build import how_to_build
from aenv_container.criu.dump import DumpTarget
from aenv_container.criu.worker import Criu
from aenv_container.settings import ContainerSettings
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.processes import boot_id
from aenv_core.host.trials import empty_disks, lone_slot
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError, SetupError
from aenv_core.model.machine import MachineSpec, Resources
from aenv_core.model.node import Finding


def working_criu(settings: ContainerSettings, host: Host) -> Criu | Finding:
    """A tested CRIU, or why there is none. A pass holds until the host boots again."""
    try:
        program = find_criu(host.cache, settings.criu)
    except SetupError as error:
        cure = "correct or remove that setting" if settings.criu else how_to_build()
        return Finding("warning", str(error), cure)
    status = program.stat()
    identity = f"{boot_id()} {program} {status.st_size} {status.st_mtime_ns}"
    name = hashlib.sha256(identity.encode()).hexdigest()[:32]
    criu = Criu(program, host.cache / "criu" / "passed" / name, has_patches(program))
    try:
        if not criu.kernel_facts.exists():
            criu.kernel_facts.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=criu.kernel_facts.parent) as folder:
                untested = replace(criu, kernel_facts=Path(folder, name))
                _round_trip(
                    untested, replace(host, home=Path(folder), instance=secrets.token_hex(4))
                )
                untested.kernel_facts.rename(criu.kernel_facts)
    except (AenvError, OSError, subprocess.CalledProcessError) as error:
        cure = "use a kernel with CONFIG_CHECKPOINT_RESTORE, or set plugins.container.criu"
        if os.geteuid():
            cure = "run this as root"
        return Finding("warning", f"{program} failed a trial ({error})", cure)
    return criu


def _round_trip(criu: Criu, host: Host) -> None:
    (memory := host.home / "memory").mkdir()
    disks = empty_disks(host.home)
    with ExitStack() as stack:
        stack.callback(Cgroup.of_home(host.instance).remove)
        containers = Containers(host, criu, merge_memory=False)
        stack.callback(containers.close)
        spec = MachineSpec("saved", Resources(1, 128, 1), 16, disks, lone_slot(stack))
        with containers.start(spec) as original:
            original.freeze()
            target = DumpTarget(memory, lambda: None, lambda _: None, original.tracking, {}, 0)
            formats = original.save_memory(target)
            files = {name: memory / name for name in formats}
        spec = replace(spec, id="restored", network=lone_slot(stack), memory=files)
        with containers.start(spec) as copy, copy.open_socket() as connection:
            connection.connect(copy.AGENT_ADDRESS)
