"""The VMM role: runs machines."""

import socket
from collections.abc import Collection
from typing import Protocol

from aenv_core.model.machine import MachineSpec, Usage


class Machine(Protocol):
    """A running guest. It outlives the server unless it is stopped."""

    async def connect(self) -> socket.socket:
        """Open a stream to the agent, which no guest process can use. Raises OSError."""

    async def wait(self) -> str:
        """Wait until the machine has ended, and say why."""

    async def usage(self) -> Usage: ...

    async def has_lost_writes(self) -> bool:
        """Whether the host failed to store what the guest wrote. Asked while its disk is full."""

    async def stop(self, *, keep_disk: bool = False) -> None:
        """End the machine and release all that it holds. Safe to repeat.

        With `keep_disk`, the private disk then holds all that the guest wrote, or this raises.
        """


class Vmm(Protocol):
    async def start(self, spec: MachineSpec) -> Machine:
        """Boot a machine. A failure leaves nothing behind."""

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        """Find the wanted machines that still run, and remove every trace of all others.

        Called once, before any `start`.
        """
