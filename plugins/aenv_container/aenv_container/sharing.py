"""How much memory a copy shares with other copies. The kernel counts none of it as the copy's."""

from dataclasses import dataclass

from aenv_container import processes
from aenv_core.host.cgroups import Cgroup


@dataclass(frozen=True)
class SharedMemory:
    cgroup: Cgroup
    inherited: int
    """The bytes that the copy shared at its start."""

    def estimate(self) -> int:
        """Too high if the guest's processes share pages with each other."""
        if not self.inherited:
            return 0
        mapped = processes.anonymous_bytes(self.cgroup) - self.cgroup.anonymous_bytes()
        return min(max(mapped, 0), self.inherited)
