"""What machines need of the network."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address
from typing import NamedTuple, Protocol

from aenv_core.model.machine import NetworkSlot
from aenv_core.model.network import Egress
from aenv_core.model.traffic import Traffic


@dataclass(frozen=True)
class GuestSetup:
    """The contents of the files that every guest needs in order to use the network."""

    resolv_conf: bytes
    authority: bytes = b""
    """The gate's certificate. It is in PEM, as the next two are."""
    extra_certificates: bytes = b""
    host_bundle: bytes = b""
    """The public authorities, for an image that has none."""

    @cached_property
    def digest(self) -> str:
        """Changes with what a guest must trust."""
        return hashlib.sha256(self.authority + self.extra_certificates).hexdigest()[:32]


class Link(NamedTuple):
    """Two members of a group, by their numbers. Unless `is_open`, only volumes pass."""

    one: int
    other: int
    is_open: bool


class Network(Protocol):
    """Lends a slot to each machine. Call `recover` once, before any other method.

    A *slot* is the network of one machine: a namespace, and an address at which the host reaches
    the guest. A slot is *lent* from `acquire` or `recover` until `release`, and outlives the
    server. No two lent slots share an index, but a later loan may get the same index, so pass
    the very object that was lent. A slot's *egress* says what its guest may connect to.
    """

    @property
    def guest_setup(self) -> GuestSetup: ...

    @property
    def resolvers(self) -> Sequence[IPv4Address]: ...

    async def recover(
        self, in_use: Collection[int], spared: Collection[int] = ()
    ) -> dict[int, NetworkSlot]:
        """Lend the earlier server's slots with these indexes again, and remove all its others.

        A worker removes only slots whose indexes it lends, and leaves those in `spared` to others.
        The slots keep their egress. A slot that is gone, as after a reboot, is left out of the
        result, and `acquire` does not use its index. Raises SetupError.
        """

    async def acquire(self) -> NetworkSlot:
        """Lend a slot that has no guest's link in it, and the default egress.

        Raises CapacityError if every address is in use, or if the kernel or the gate refuses.
        """

    async def set_egress(
        self, slot: NetworkSlot, egress: Egress, *, needs_gate: bool = True
    ) -> None:
        """Replace a lent slot's egress. Raises AenvError if the rules cannot be applied.

        All names need the *gate*, a helper process. If it does not start, rules that list no
        name still apply, and with `needs_gate=False` all do. No name is reached until it runs.
        """

    async def link(self, slots: Sequence[NetworkSlot], links: Sequence[Link]) -> None:
        """Join the slots of a group's members, whose machines have started. Raises AenvError."""

    async def set_passing(self, slots: Sequence[NetworkSlot], is_passing: bool) -> None:
        """Have the slots' links drop all packets, or pass them again. Raises AenvError."""

    async def blocked(self, slot: NetworkSlot) -> list[str]:
        """Some of the names and `address:port`s that the slot's guest was refused.

        Never raises. The list is empty if the slot is not lent.
        """

    async def traffic(
        self, slot: NetworkSlot, since: int, *, saves_first: bool
    ) -> tuple[Traffic | None, int]:
        """The egress log after the cursor `since`, which is 0 at first, and the next cursor.

        `saves_first` waits until the guest's downloads are in its recording. Never raises.
        """

    def capture(self, slot: NetworkSlot, on_packet: Callable[[bytes], None]) -> Callable[[], None]:
        """Pass on the guest's IP packets that `network.capture` selects. Raises OSError.

        Returns a function that passes on those which are left, and ends the capture.
        """

    async def release(self, slot: NetworkSlot) -> None:
        """End a loan. Returns at once, never raises, and is safe to repeat."""
