"""Fakes of the parts of a host that a node uses besides its VMM."""

import hashlib
import itertools
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from ipaddress import IPv4Address, IPv4Interface
from pathlib import Path

from aenv_core.images.image import Image, Log
from aenv_core.images.service import Images
from aenv_core.machines.admission import HostUse
from aenv_core.model.errors import NotFoundError
from aenv_core.model.machine import NetworkSlot
from aenv_core.model.network import Egress
from aenv_core.model.recipe import RegistryLogin
from aenv_core.model.traffic import Traffic
from aenv_core.network.interface import GuestSetup, Link
from aenv_core.snapshots.volume import Volume
from aenv_core.testing.fakes.faults import Faults
from aenv_core.testing.fakes.guest import write_fake_file

# Loopback addresses, so that a dial to a fake sandbox's port stays on this host.
_FIRST_ADDRESS = IPv4Address("127.77.0.0")
_GATEWAY, _GUEST = IPv4Interface("192.0.2.1/30"), IPv4Interface("192.0.2.2/30")
_IMAGE_FILES = {
    "/etc/mtab": b"",
    "/etc/passwd": b"root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n",
}


class FakeNetwork:
    """A `Network` that carries no packets. Like the real one, it outlives a node's restart."""

    guest_setup = GuestSetup(b"nameserver 192.0.2.1\n")
    resolvers = (IPv4Address("192.0.2.1"),)

    def __init__(self, faults: Faults | None = None) -> None:
        self.faults = faults or Faults()
        self.slots: dict[int, NetworkSlot] = {}
        """The slots that are lent, by index."""
        self.egress: dict[int, Egress] = {}
        """The rules of each lent slot."""
        self.refused: dict[int, list[str]] = {}
        """What `blocked` says of a slot. A test fills it."""
        self.logs: dict[int, list[Traffic]] = {}
        """What `traffic` gives for a slot, one after the other. A test fills it."""
        self.linked: dict[int, list[int]] = {}
        """For each slot of a group's member, the slots of all members."""
        self.cut: set[int] = set()
        """The slots whose links to other members drop all packets."""

    async def recover(
        self, in_use: Collection[int], spared: Collection[int] = ()
    ) -> dict[int, NetworkSlot]:
        await self.faults.before("network.recover")
        for index in self.slots.keys() - in_use:
            self._remove(index)
        return dict(self.slots)

    async def acquire(self) -> NetworkSlot:
        await self.faults.before("network.acquire")
        index = next(index for index in itertools.count(1) if index not in self.slots)
        address = _FIRST_ADDRESS + index
        slot = NetworkSlot(index, Path("/nonexistent"), address, "guest", _GATEWAY, _GUEST, 1500)
        self.slots[index], self.egress[index] = slot, Egress()
        return slot

    async def set_egress(
        self, slot: NetworkSlot, egress: Egress, *, needs_gate: bool = True
    ) -> None:
        if self.egress[slot.index] != egress:
            await self.faults.before("network.set_egress")
            if self.slots.get(slot.index) is slot:
                self.egress[slot.index] = egress

    async def link(self, slots: Sequence[NetworkSlot], links: Sequence[Link]) -> None:
        await self.faults.before("network.link")
        for slot in slots:
            if self.slots.get(slot.index) is slot:
                self.linked[slot.index] = [each.index for each in slots]

    async def set_passing(self, slots: Sequence[NetworkSlot], is_passing: bool) -> None:
        await self.faults.before("network.set_passing", can_fail=not is_passing)
        for slot in slots:
            if self.slots.get(slot.index) is slot:
                (self.cut.discard if is_passing else self.cut.add)(slot.index)

    async def blocked(self, slot: NetworkSlot) -> list[str]:
        return list(self.refused.get(slot.index, ())) if self.slots.get(slot.index) is slot else []

    async def traffic(
        self, slot: NetworkSlot, since: int, *, saves_first: bool
    ) -> tuple[Traffic | None, int]:
        logs = self.logs.get(slot.index, []) if self.slots.get(slot.index) is slot else []
        return (sum(logs[since:], Traffic()), len(logs)) if logs[since:] else (None, since)

    def capture(self, slot: NetworkSlot, on_packet: Callable[[bytes], None]) -> Callable[[], None]:
        return lambda: None

    async def release(self, slot: NetworkSlot) -> None:
        await self.faults.before("network.release", can_fail=False)
        if self.slots.get(slot.index) is slot:
            self._remove(slot.index)

    def _remove(self, index: int) -> None:
        del self.slots[index], self.egress[index]
        self.refused.pop(index, None)
        self.logs.pop(index, None)
        self.linked.pop(index, None)
        self.cut.discard(index)


class FakeMemory(HostUse):
    """The host's memory and CPU, as a test sets them. Fake machines take none of either."""

    def __init__(self) -> None:
        self.total_mb = self.available_mb = 64 << 10
        self.stalled_percent = self.runnable = 0.0

    def runnable_per_cpu(self) -> float:
        return self.runnable

    def sizes_mb(self) -> tuple[int, int]:
        return self.total_mb, self.available_mb

    def pressure(self) -> float:
        return self.stalled_percent


class FakeVolume(Volume):
    """Plain folders with fake disks, whose free space a test sets."""

    def __init__(self, home: Path) -> None:
        super().__init__(home)
        self.size_mb = self.available_mb = 1 << 20
        self._blank = home / "blank"

    def open(self) -> None:
        for folder in self.files, self.private:
            folder.mkdir(parents=True, exist_ok=True)
        write_fake_file(self._blank, {})

    def blank(self, size_mb: int) -> Path:
        return self._blank

    def clone(self, source: Path, destination: Path) -> None:
        content = source.read_bytes()
        with destination.open("xb") as file:
            file.write(content)

    def total_mb(self) -> int:
        return self.size_mb

    def free_mb(self) -> int:
        return self.available_mb

    def used_mb(self) -> int:
        return self.size_mb - self.available_mb

    def release_deleted(self, *, thorough: bool) -> None:
        """Deleted files never counted."""


class _FakeImageContent:
    async def write_disk(self, destination: Path, log: Log) -> None:
        write_fake_file(destination, _IMAGE_FILES)


class FakeImages(Images):
    """Every reference names an image, whose fake disk has the accounts `root` and `user`."""

    def __init__(self) -> None:
        self.ready_made = None

    async def resolve(self, reference: str, login: RegistryLogin | None, log: Log) -> Image:
        key = hashlib.sha256(reference.encode()).hexdigest()
        return Image(key, {}, None, None, _FakeImageContent())


class FakeStore:
    """A `SnapshotStore` in a dictionary. It does not check keys."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self.blobs: dict[str, bytes] = {}

    async def put(self, key: str, data: bytes) -> None:
        await self._faults.before("store.put")
        self.blobs.setdefault(key, data)

    async def get(self, key: str, offset: int = 0, length: int | None = None) -> bytes:
        await self._faults.before("store.get")
        if key not in self.blobs:
            raise NotFoundError(f"the snapshot store has no blob {key}")
        return self.blobs[key][offset:][:length]

    async def exists(self, key: str) -> bool:
        await self._faults.before("store.exists")
        return key in self.blobs

    async def delete(self, key: str) -> None:
        await self._faults.before("store.delete")
        self.blobs.pop(key, None)

    async def keys(self, prefix: str) -> AsyncIterator[str]:
        await self._faults.before("store.keys")
        for key in sorted(key for key in self.blobs if key.startswith(prefix)):
            yield key
