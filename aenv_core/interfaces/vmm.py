"""The VMM role: starts, freezes, saves, restores and stops machines.

Terms:

- A *machine* is one container or microVM. It runs on when the server stops, until `stop` ends it.
- The *guest* is all that runs in a machine. The guest's PID 1 is the *agent*, `Host.agent`.
- The *private disk* is the only one of a machine's `Disks` that the guest writes to.
- A machine is *running*, *frozen* (no guest process gets CPU time) or *ended*.
- A *save* copies a frozen machine's private disk, and optionally its memory, into files.
- A *boot* starts a machine from disks alone. A *restore* starts a new machine from a save with
  memory, and the saved processes go on in the new machine. One save can be restored many times.

For example, the core forks a machine with these calls:

    parent = await vmm.start(spec)  # a boot, since `spec.memory` is empty
    stream = await parent.connect()  # carries commands and files

    await parent.flush()
    await parent.freeze()
    stream.close()
    formats = await parent.save(saved_disk, folder)
    await parent.thaw()
    stream = await parent.connect()  # the parent goes on as before

    # `child_spec` has another id and network slot, and a clone of `saved_disk` as its private disk.
    memory = {name: folder / name for name in formats}
    child = await vmm.start(replace(child_spec, memory=memory))

docs/plugins.md says how a VMM starts the agent, and `aenv_core.testing.vmm` tests this contract.
"""

import socket
from collections.abc import Callable, Collection, Mapping
from ipaddress import IPv4Address
from pathlib import Path
from typing import Protocol, runtime_checkable

from aenv_core.model.group import Mount
from aenv_core.model.machine import BlankSpec, Capabilities, MachineSpec, Reading, Resources, Usage


class Machine(Protocol):
    """One container or microVM.

    The core calls only one of `measure`, `resize`, `flush`, `freeze`, `thaw`, `save` and `stop` at
    a time, and cancels these calls only when the server stops. The other methods may overlap them.

    `usage`, `measure`, `resize`, `flush`, `freeze`, `thaw` and `save` raise AenvError if they fail
    or the machine has ended, and DiskFullError if the cause is the host's full disk.
    """

    async def connect(self) -> socket.socket:
        """Open a connection to the agent: a Unix stream socket that no guest process can use.

        Raises OSError, after which the core takes the machine for crashed.
        """

    async def wait(self) -> str:
        """Wait until the machine has ended, and return why.

        That is `OUT_OF_MEMORY` or a `GuestFault` if the guest is to blame, or else any other words.
        """

    async def console(self) -> str:
        """The last output of the guest's own kernel, as one printable line. Empty without one."""

    async def usage(self) -> Usage:
        """What the running or frozen machine costs the host, and what a save would involve."""

    async def measure(self) -> Reading:
        """What the running guest uses. The core asks every few seconds.

        A guest that does not answer must not delay this call by more than a second.
        """

    async def resize(self, resources: Resources) -> None:
        """Set the CPUs and raise the memory of the running or frozen machine.

        Later saves are restored at the new size. The core calls this only if `Capabilities.resizes`
        is set. Other VMMs raise UnsupportedError.
        """

    async def has_lost_writes(self) -> bool:
        """Whether the host failed to store a guest's write. Asked while the host's disk is full."""

    async def flush(self) -> None:
        """Write the running guest's cache to the private disk, to shorten the freeze of a save."""

    async def freeze(self) -> None:
        """Return once no guest process runs. Safe to repeat. On failure, the guest runs on."""

    async def thaw(self) -> None:
        """Let a frozen machine run again. Does nothing to a running machine."""

    async def save(self, disk: Path, memory: Path | None) -> Mapping[str, str]:
        """Save the frozen machine, which stays frozen. The core has closed its agent connections.

        Creates the file `disk`: a clone of the private disk, with all that the guest has written.
        If `memory` names an empty folder, also writes the rest of the machine's state to a few
        files there, and returns each file's format by its name. Guest pages must lie on 4 KiB
        boundaries in those files, so that the store can share equal pages. No file needs to be
        synced.

        Raises CannotSaveError if the guest holds something that cannot be saved, and DiskFullError
        if the files do not fit. After either error, the machine can be thawed unharmed.
        """

    def interrupt(self) -> None:
        """Kill the guest now, if a guest can keep one of this machine's calls from returning.

        The core calls this when it wants to `stop` the machine, and an earlier call does not end.
        """

    async def stop(self, *, keep_disk: bool = False) -> None:
        """End the machine, and release all that the VMM made for it. Safe to repeat.

        A frozen guest does not run again. The private disk's file stays, for the core to delete.
        With `keep_disk`, that file holds all that the guest wrote, or else this raises AenvError.
        """


@runtime_checkable
class TrimmableMachine(Protocol):
    """A `Machine` that can give the space of deleted files back to the host. This is optional.

    Without these methods, deleted files keep their space until the machine ends. Both may overlap
    any call of `Machine`, and both raise AenvError if they fail.
    """

    async def used_disk_bytes(self) -> int:
        """How much of the private disk the guest's files take."""

    async def trim(self) -> None:
        """Punch holes in the private disk where the guest has no files. Small gaps may stay."""


@runtime_checkable
class IncrementalMachine(Protocol):
    """A `Machine` whose saves can use the files of its last save again. This is optional."""

    async def save_changes(
        self, disk: Path, memory: Path, earlier: Mapping[str, Path]
    ) -> Mapping[str, str]:
        """`Machine.save`, whose result may also name `earlier` files that it has not written.

        `earlier` has the memory files of the last save that the core kept of this machine, or else
        of the save that it was restored from. Any of them may be missing.
        """


@runtime_checkable
class SharingMachine(Protocol):
    """A `Machine` that shares the host's CPUs with others. This is optional.

    Both methods return at once, never raise, and may overlap any other call.
    """

    def cpu_wait_seconds(self) -> float:
        """How long, since its start, the machine could have run while others had the CPU."""

    def favour(self, is_favoured: bool) -> None:
        """Give the machine its CPUs ahead of all that are not favoured, or end that."""


@runtime_checkable
class LayeredMachine(Protocol):
    """A `Machine` whose changed files can be listed. Without this, no shared verifier can grade."""

    async def read_layers(self, request: bytes) -> bytes:
        """Run `AGENT changes PRIVATE/upper TEMPLATE/upper IMAGE...` out of the guest's reach.

        Gives it `request` as input, and returns its output. The machine runs, and the call overlaps
        no other that `Machine` lists. Raises CapacityError for the status EOVERFLOW, or AenvError.
        """


@runtime_checkable
class MemberMachine(Protocol):
    """A `Machine` that can be a member of a group: see `model.group`. This is optional.

    The core calls these methods on a running machine that it has just started, and `join` first.
    All raise AenvError. A save keeps what they did, and its restore gets `MachineSpec.membership`.

    A member's connections within `GROUP_NETWORK` are not outside ones: they go on in a restore.
    A member must not run during a save. If it would have to, `save` raises SaveLaterError.
    """

    async def join(self, address: IPv4Address, hostname: str) -> None:
        """Name the guest, and add `address` to its link, as its source for `GROUP_NETWORK`."""

    async def mount(self, mount: Mount, holder_disk: Path | None) -> None:
        """Mount in the guest, and make `mount.path` if it is missing.

        A volume is the folder `/volumes/NAME` of `holder_disk`, and is made if it is missing.
        That is the private disk of this machine, or of a member that it reaches on `VOLUME_PORT`.
        """

    async def unmount(self, path: str) -> None:
        """Undo the mount of a folder, and remove `path`."""


class Vmm(Protocol):
    """Starts the machines of one home, and finds them again after a restart of the server."""

    @property
    def capabilities(self) -> Capabilities:
        """What this VMM can do on this host."""

    async def start(self, spec: MachineSpec) -> Machine:
        """Boot a machine, or restore one if `spec.memory` has files, and return it running.

        With `spec.membership`, the machine is returned frozen.
        A start that fails or is cancelled leaves nothing behind, and a failed restore never falls
        back to a boot. The VMM may make the spec's read-only files readable to all users.

        Raises CorruptDataError if saved memory is damaged or missing, UnsupportedError if this host
        cannot restore it (for example, it was saved on another kind of CPU), CapacityError if the
        host lacks the memory, DiskFullError if the host's disk is full, and otherwise AenvError.
        """

    async def recover(self, wanted: Collection[str]) -> dict[str, Machine]:
        """Return the machines with the `wanted` ids that still exist, and remove all others.

        The core calls this once, before any `start`. A machine that was being saved when the last
        server died must work again. It may be frozen or running: the core then freezes or thaws it.
        """


@runtime_checkable
class BlankMachine(Protocol):
    """What `BlankVmm.start_blank` returns, besides a `Machine`."""

    async def give_disks(self, image: Path, template: Path, *below_image: Path) -> None:
        """Make this the machine that a boot from these disks gives. Raises as `Vmm.start` does.

        Before this call, the core calls only `wait`, `console`, `has_lost_writes` and `stop`.
        """


@runtime_checkable
class BlankVmm(Protocol):
    """A `Vmm` that can do most of a boot before the template is known. This is optional."""

    async def start_blank(self, spec: BlankSpec) -> Machine:
        """Start a `BlankMachine`, for the warm pool. No later server wants it while it is blank."""


@runtime_checkable
class WorkerVmm(Protocol):
    """A `Vmm` that each worker of a node opens, for the machines that it owns. This is optional.

    The main worker has opened and recovered its own before any other does. `host.shared` has counts
    and locks for what the workers' VMMs must agree on.
    """

    async def recover_own(
        self, wanted: Collection[str], is_own: Callable[[str], bool]
    ) -> dict[str, Machine]:
        """`Vmm.recover`, which leaves alone each machine whose id `is_own` denies."""
