"""Runs the launcher, which becomes a sandbox."""

import platform
import subprocess
from collections.abc import Mapping
from pathlib import Path

from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import AenvError
from aenv_core.model.machine import HOSTNAME, MachineSpec

AGENT_SOCKET = "aenv-agent"

# Each sandbox has host ids of its own for its first 65,536, since the kernel rations pipes and the
# like by user. Larger ids, which only turn up as owners in archives, share one range.
_OWN_IDS = 1 << 16
_OWN_BASE = 0x4000_0000
_SHARED_BASE = 0x8000_0000
_SHARED_IDS = 0x7FFE_0000

# A crash of the host loses the disk anyway, so it is never flushed. Its inode tables stay holes.
PRIVATE_FLAGS = ("nobarrier", "noinit_itable", "noauto_da_alloc", "no_prefetch_block_bitmaps")
_VISIBLE_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "memory", "pids")


def launcher_path() -> Path:
    return Path(__file__).parent / "bin" / f"aenv-launcher-{platform.machine()}"


class Launcher:
    def __init__(self, folder: Path, agent: Path, seccomp_filter: bytes) -> None:
        stage, filter_path = folder / "stage", folder / "seccomp.bpf"
        stage.mkdir(parents=True, exist_ok=True)
        filter_path.write_bytes(seccomp_filter)
        self._fixed = [
            str(launcher_path()),
            f"agent={agent}",
            f"filter={filter_path}",
            f"stage={stage}",
            f"socket={AGENT_SOCKET}",
            f"hostname={HOSTNAME}",
            f"private_options={','.join(PRIVATE_FLAGS)}",
        ]

    def arguments(
        self, spec: MachineSpec, cgroup: Cgroup, devices: Mapping[str, Path]
    ) -> list[str]:
        root = _OWN_BASE + spec.network.index * _OWN_IDS
        views = [f"{name}:{cgroup.v1[name]}" for name in _VISIBLE_CONTROLLERS if cgroup.v1]
        return [
            *self._fixed,
            f"root_id={root}",
            f"id_map=0 {root} {_OWN_IDS}\n{_OWN_IDS} {_SHARED_BASE} {_SHARED_IDS}",
            f"shm_options=mode=1777,size={spec.resources.memory_mb // 2}m",
            *(f"{name}={device}" for name, device in devices.items()),
            *(f"join={file}" for file in cgroup.v1_join_files),
            *([f"cgroup2={cgroup.v2}"] if cgroup.v2 else []),
            *(f"view={view}" for view in views or [f":{cgroup.v2}"]),
        ]

    def launch(self, spec: MachineSpec, cgroup: Cgroup, devices: Mapping[str, Path]) -> int:
        """Blocks until the agent runs, and returns its pid."""
        result = subprocess.run(
            self.arguments(spec, cgroup, devices),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={},
            start_new_session=True,
            check=False,
        )
        if result.returncode or result.stderr:
            cause = result.stderr.decode(errors="replace").partition("\n")[0]
            raise AenvError(f"cannot start the sandbox: {cause or f'status {result.returncode}'}")
        return int(result.stdout)
