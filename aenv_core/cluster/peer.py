"""What a node says of itself, and what a gateway may ask of it besides `Platform`'s calls."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Protocol

from pydantic import TypeAdapter

from aenv_core.model.machine import Cpu, Resources
from aenv_core.model.node import NOTHING, NodeMode


@dataclass(frozen=True)
class Traits:
    """What seldom changes."""

    address: str
    heartbeat_seconds: float
    lost_seconds: float
    version: str = ""
    vmm: str = ""
    max_sandboxes: int = 0
    cpus: int = 0
    memory_mb: int = 0
    disk_mb: int = 0
    cpu: Cpu | None = None
    snapshots: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Pulse:
    """It comes with each heartbeat, and with the reply to each call."""

    at: float
    is_serving: bool = False
    mode: NodeMode = NodeMode.ACTIVE
    """The one that it acts on."""
    sandboxes: int = 0
    requested: Resources = NOTHING
    free_memory_mb: int = 0
    free_disk_mb: int = 0
    busy_cpus: float = 0
    paused: int = 0
    builds: int = 0
    is_drained: bool = False
    problem: str | None = None


TRAITS, PULSE = TypeAdapter(Traits), TypeAdapter(Pulse)


class Peer(Protocol):
    async def ping(self) -> None: ...

    async def heed(self) -> None:
        """Read its mode from the catalog now."""

    async def take_in(self, sandbox_id: str) -> None:
        """Adopt a sandbox, unless another node has. Raises CapacityError."""

    async def let_go(self, sandbox_id: str) -> None:
        """Store a paused sandbox, and leave it without a node."""

    async def store(self, snapshot_id: str) -> None:
        """Make a snapshot usable on every node."""

    async def note_cut_stream(self, sandbox_id: str, pid: int, position: int) -> None:
        """A command's stream broke between node and gateway, with that much of it passed on."""

    async def ensure_base(self, owner: str) -> None: ...

    async def read_upload(self, owner: str, upload: str) -> AsyncIterator[bytes]: ...

    async def admit_encrypted_tunnel(self, sandbox_id: str) -> tuple[str, str]:
        """A ticket for one connection, and what the node will answer to it, both in hex."""

    async def admit_tunnel(self, sandbox_id: str) -> tuple[str, str]:
        """The same for a `PLAIN_TUNNEL`."""
