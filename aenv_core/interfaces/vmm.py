"""The VMM role: runs machines."""

import socket
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from aenv_core.model.machine import Capabilities, MachineSpec, Reading, Resources, Usage


class Machine(Protocol):
    """A guest. It outlives the server unless it is stopped.

    The core overlaps none of `measure`, `resize`, `flush`, `freeze`, `thaw`, `save` and `stop`, and
    cancels them only when the server stops. All but `stop` raise AenvError.
    """

    async def connect(self) -> socket.socket:
        """Open a stream to the agent, which no guest process can use. Raises OSError."""

    async def wait(self) -> str:
        """Wait until the machine has ended, and say why: `OUT_OF_MEMORY`, or any other words."""

    async def console(self) -> str:
        """The end of what its own kernel printed, if it has one, as one printable line."""

    async def usage(self) -> Usage: ...

    async def measure(self) -> Reading:
        """Asked every few seconds while it runs. A guest holds it up for a second at most."""

    async def resize(self, resources: Resources) -> None:
        """Set its CPUs and raise its memory, running or frozen. Only with `Capabilities.resizes`.

        What it saves from then on is restored at the new size.
        """

    async def has_lost_writes(self) -> bool:
        """Whether the host failed to store what the guest wrote. Asked while its disk is full."""

    async def flush(self) -> None:
        """Write back what the running guest has cached, so that a `save` holds it up less."""

    async def freeze(self) -> None:
        """Returns once nothing in the guest runs. Safe to repeat. A failure leaves it running."""

    async def thaw(self) -> None:
        """Safe to repeat."""

    async def save(self, disk: Path, memory: Path | None) -> Mapping[str, str]:
        """Capture a frozen machine, whose streams to the agent are closed. It stays frozen.

        Makes `disk`, a clone of the private disk with all that the guest wrote. With `memory`, an
        empty folder, it also puts the rest of the machine's state in a few files there, and returns
        their formats by name. Guest pages lie on 4 KiB boundaries in them. Nothing is synced.

        Raises CannotSaveError for what the guest holds, and DiskFullError. Neither harms it.
        """

    def interrupt(self) -> None:
        """`stop` waits for one of those calls. If the guest can hold that up, end the guest now."""

    async def stop(self, *, keep_disk: bool = False) -> None:
        """End the machine and release all that it holds. Safe to repeat.

        A frozen one does not run again. With `keep_disk`, the private disk then holds all that the
        guest wrote, or this raises.
        """


@runtime_checkable
class TrimmableMachine(Protocol):
    """Optional for a `Machine`. Without it, deleted files keep their space until the guest ends.

    These two may overlap any call of `Machine`. Both raise AenvError.
    """

    async def used_disk_bytes(self) -> int:
        """What the guest's files take of its private disk."""

    async def trim(self) -> None:
        """Punch holes in the private disk where the guest has no files. It may skip small gaps."""


class Vmm(Protocol):
    @property
    def capabilities(self) -> Capabilities: ...

    async def start(self, spec: MachineSpec) -> Machine:
        """Boot a machine, or restore one from `spec.memory`. A failure leaves nothing behind.

        Files that cannot be restored raise CorruptDataError. They never lead to a boot. Those from
        an unlike host raise UnsupportedError. Read-only files may be made readable to all users.
        """

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        """Find the wanted machines that still exist, and remove every trace of all others.

        Called once, before any `start`. A machine that was being saved is whole again, but may be
        frozen or not.
        """
