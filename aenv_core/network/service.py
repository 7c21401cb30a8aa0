"""Lends network slots, keeps a few ready, and recycles used ones."""

import asyncio
import logging
import os
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Network
from itertools import count
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from aenv_core.host.daemons import listening_at
from aenv_core.host.shared import SharedCounts
from aenv_core.host.tasks import Tasks, keep_repeating
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError, CapacityError, SetupError
from aenv_core.model.machine import NetworkSlot
from aenv_core.model.network import Egress
from aenv_core.model.traffic import FailedRequest, Traffic
from aenv_core.network import blocked, certificates, peers, rules, slots
from aenv_core.network.access import HostAccess, find_access, gate_settings
from aenv_core.network.capture import Capture
from aenv_core.network.firewall import Firewall
from aenv_core.network.free_indexes import FreeIndexes
from aenv_core.network.gate import counters
from aenv_core.network.gate.authority import Authority
from aenv_core.network.gate.client import GateClient, GateDownError
from aenv_core.network.gate.services import GateServices, serve_gate
from aenv_core.network.interface import GuestSetup, Link, Network
from aenv_core.network.layout import parse_slot_name
from aenv_core.network.namespace_store import NamespaceStore
from aenv_core.settings.network import NetworkSettings
from aenv_core.settings.schema import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_MIN_READY = 4
_MAX_READY = 64  # for all workers together
_THREADS = 4
_REPAIR_SECONDS = 1.0
# The kernel removes a dead guest's link for free, unless an unfinished connection holds it.
_LINK_WAITS = (0.05, 0.1, 0.35)
# An empty slot resets connections to its last guest. The proxy probes them every 2 seconds.
_REFUSING_SECONDS = 3.0
_SAVING_SECONDS = 600
_REPORT_TRIES = 2


@dataclass
class _Slot:
    public: NetworkSlot
    namespace: int
    commands: str | None
    """What `rules.egress_rules` gave for the rules in force. None if those are not known."""
    egress: Egress | None = field(default_factory=Egress)
    """None when it is not known what the slot and the gate have."""
    reusable: bool = True
    has_filtered: bool = False
    """Whether rules were applied for the present guest, so that the slot may have blocked it."""
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


def network_folder(host: Host) -> Path:
    return host.home / "network"


class LinuxNetwork:
    """The real `Network`, made of namespaces, veth pairs and nftables rules."""

    _firewall: Firewall
    _is_own: Callable[[int], bool]
    """Whether this worker lends the slot of that index."""
    _free: FreeIndexes

    def __init__(
        self,
        settings: NetworkSettings,
        host: Host,
        access: HostAccess,
        store: NamespaceStore,
        gate: GateClient,
        guest_setup: GuestSetup,
    ) -> None:
        self._settings = settings
        self._host = host
        self._access = access
        self.guest_setup = guest_setup
        self.resolvers = access.resolvers
        self._default_commands = rules.egress_rules(Egress(), access)
        self._store = store
        self._threads = ThreadPoolExecutor(_THREADS, "aenv-network")
        self._tasks = Tasks()
        self._gate = gate
        self._descriptors: dict[int, int | None] = {}
        """Every index that is taken, with its slot's namespace once that exists."""
        self._ready: deque[_Slot] = deque()
        self._lent: dict[int, _Slot] = {}
        self._running_low = asyncio.Event()

    async def recover(
        self, in_use: Collection[int], spared: Collection[int] = ()
    ) -> dict[int, NetworkSlot]:
        worker, others = self._host.worker, frozenset(spared)

        def is_own(index: int) -> bool:
            return index % worker.count == worker.number and index not in others

        self._is_own = is_own
        try:
            await self._in_thread(self._recover, frozenset(in_use), others)
            await self._gate.recover(self._lent, is_own)
        except OSError as error:
            raise _setup_error(error) from error
        self._running_low.set()
        self._tasks.spawn(self._keep_ready())
        repairs = {"Sandboxes cannot look names up": self._gate.repair}
        if worker.is_main:
            firewall = partial(self._in_thread, self._firewall.repair)
            repairs["Cannot check the sandboxes' firewall rules"] = firewall
        for failure, repair in repairs.items():
            self._tasks.spawn(keep_repeating(repair, _REPAIR_SECONDS, failure, logging.ERROR))
        return {index: slot.public for index, slot in self._lent.items()}

    async def acquire(self) -> NetworkSlot:
        while not self._ready:
            # If the caller leaves, the new slot is there for the next one.
            await self._tasks.finish(self._add_slot())
        slot = self._ready.popleft()
        self._lent[slot.public.index] = slot
        if len(self._ready) < _MIN_READY:
            self._running_low.set()
        return slot.public

    async def set_egress(
        self, slot: NetworkSlot, egress: Egress, *, needs_gate: bool = True
    ) -> None:
        lent = self._lent[slot.index]
        if lent.egress != egress or lent.lock.locked():
            try:
                await self._tasks.finish(self._apply_egress(lent, egress))
            except OSError as error:
                is_harmless = not (needs_gate and egress.allowed_names())
                if not (isinstance(error, GateDownError) and is_harmless):
                    raise AenvError(f"cannot apply the network rules: {error}") from error

    async def link(self, slots: Sequence[NetworkSlot], links: Sequence[Link]) -> None:
        await self._change_group(slots, partial(peers.link_slots, links=links, mtu=slots[0].mtu))

    async def set_passing(self, slots: Sequence[NetworkSlot], is_passing: bool) -> None:
        await self._change_group(slots, partial(peers.set_passing, is_passing=is_passing))

    async def _change_group(
        self, members: Sequence[NetworkSlot], change: Callable[[list[int]], None]
    ) -> None:
        lent = [self._lent.get(slot.index) for slot in members]
        if not all(each and each.public is slot for each, slot in zip(lent, members, strict=True)):
            raise AenvError("the group has ended")
        namespaces = []
        for slot in filter(None, lent):
            slot.reusable = False  # so its links go with it, and its namespace outlasts this call
            namespaces.append(slot.namespace)
        try:
            await self._tasks.finish(self._in_thread(change, namespaces))
        except OSError as error:
            raise AenvError(f"cannot change the group's network: {error}") from error

    async def blocked(self, slot: NetworkSlot) -> list[str]:
        lent = self._lent.get(slot.index)
        if not lent or lent.public is not slot:
            return []
        found: list[str | None] = []
        with suppress(OSError):
            found.append(blocked.first_blocked(rules.host_table(self._host.instance), slot.address))
            if lent.has_filtered:
                found.append(await self._in_thread(slots.first_blocked, lent.namespace))
                if counters.is_used(lent.namespace) is not False:
                    found += (await self._gate.report(slot.index, None)).refused
        return list(filter(None, found)) if self._lent.get(slot.index) is lent else []

    async def traffic(
        self, slot: NetworkSlot, since: int, *, saves_first: bool
    ) -> tuple[Traffic | None, int]:
        deadline = time.monotonic() + _SAVING_SECONDS
        for tries in count(1):
            lent = self._lent.get(slot.index)
            if not lent or lent.public is not slot:
                return None, since
            try:
                if counters.is_used(lent.namespace) is False:
                    return None, since
                reply = await self._gate.report(slot.index, since)
            except OSError as error:
                if tries < _REPORT_TRIES and saves_first:
                    with suppress(OSError):
                        await self._gate.repair()
                    continue
                return (
                    _lost(f"the gate gave no egress log: {error}") if saves_first else None
                ), since
            if not (saves_first and reply.unsaved):
                return reply.traffic, reply.cursor
            if time.monotonic() > deadline:
                return _lost("its downloads take too long to reach their recording"), since
            await asyncio.sleep(min(0.01 * tries, 1))
        raise AssertionError

    def capture(self, slot: NetworkSlot, on_packet: Callable[[bytes], None]) -> Callable[[], None]:
        return Capture(self._lent[slot.index].namespace, on_packet).close

    async def release(self, slot: NetworkSlot) -> None:
        lent = self._lent.get(slot.index)
        if lent is not None and lent.public is slot:
            del self._lent[slot.index]
            self._tasks.spawn(self._recycle(lent))

    async def close(self) -> None:
        await self._tasks.aclose()
        await asyncio.to_thread(self._threads.shutdown)
        for namespace in self._descriptors.values():
            if namespace is not None:
                os.close(namespace)
        self._descriptors.clear()

    def _recover(self, in_use: frozenset[int], spared: frozenset[int]) -> None:
        kept: dict[int, int] = {}
        unwanted, is_main = [], self._host.worker.is_main
        stored = {name: parse_slot_name(name) for name in self._store.names()}
        # The main worker comes first, and so can remove what any of the last server's workers left.
        names = [
            name
            for name, (_, index) in stored.items()
            if index not in spared and (is_main or index in in_use or self._is_own(index))
        ]
        for name, namespace in self._store.open(names).items():
            if (index := stored[name][1]) in in_use:
                kept[index] = self._descriptors[index] = namespace
            else:
                unwanted.append(name)
                os.close(namespace)
        self._store.remove(*unwanted)
        used = (each for each, index in stored.values() if index in kept or index in spared)
        chosen = SharedCounts(self._host.worker, "addresses", 2).row(0)
        addresses = next(used, None) if is_main else IPv4Network((chosen[0], chosen[1]))
        self._firewall = Firewall(self._settings, self._host.instance, self._access, addresses)
        if is_main:
            self._firewall.install(logger.info)
            addresses = self._firewall.layout.addresses
            chosen[0], chosen[1] = int(addresses[0]), addresses.prefixlen
        for index, namespace in kept.items():
            public = slots.describe(self._firewall.layout, index, namespace)
            # Another version or other settings may have made the slot.
            self._lent[public.index] = _Slot(public, namespace, None, None, reusable=False)
        # The caller may still hold state under the index of a slot that is gone.
        for index in in_use:
            self._descriptors.setdefault(index, None)
        self._free = FreeIndexes(set(filter(self._is_own, self._firewall.layout.indexes)) - in_use)

    async def _add_slot(self) -> None:
        layout = self._firewall.layout
        # The link of a removed slot stays until the kernel has destroyed its namespace.
        index = self._free.take(lambda each: not slots.has_link(layout.host_link(each)))
        if index is None:
            raise CapacityError("every sandbox address is in use")
        self._descriptors[index] = None
        try:
            namespace = await self._in_thread(self._build, index)
        except OSError as error:
            del self._descriptors[index]
            self._free.give_back(index)
            raise CapacityError(f"cannot make a network for the sandbox: {error}") from error
        slot = _Slot(slots.describe(layout, index, namespace), namespace, self._default_commands)
        try:
            await self._gate.enforce(index, namespace, Egress())
        except OSError as error:
            self._tasks.spawn(self._remove(slot))
            raise CapacityError(f"cannot make a network for the sandbox: {error}") from error
        self._ready.append(slot)

    def _build(self, index: int) -> int:
        layout = self._firewall.layout
        namespace = slots.build(layout, index, self._access)
        try:
            # Last, so that a slot which a crash left half made vanishes by itself.
            self._store.add(layout.slot_name(index), namespace)
        except OSError:
            os.close(namespace)
            raise
        self._descriptors[index] = namespace
        return namespace

    async def _apply_egress(self, slot: _Slot, egress: Egress) -> None:
        async with slot.lock:
            if slot.egress == egress:
                return
            slot.egress, slot.has_filtered = None, True
            commands = rules.egress_rules(egress, self._access)
            try:
                await self._gate.enforce(slot.public.index, slot.namespace, egress)
            finally:
                if commands != slot.commands:
                    slot.commands = None
                    await self._in_thread(slots.apply_rules, slot.namespace, commands)
                    slot.commands = commands
            slot.egress = egress

    async def _recycle(self, slot: _Slot) -> None:
        try:
            async with slot.lock:
                if has_sent := counters.is_used(slot.namespace) is not False:
                    await self._gate.close_proxy(slot.public.index)
            await self._clear(slot)
            # Its counters are the last guest's, and the gate's closed sockets may go on sending.
            slot.reusable &= not has_sent and not counters.is_used(slot.namespace)
            if slot.reusable:
                await self._apply_egress(slot, Egress())
            table, slot.has_filtered = rules.host_table(self._host.instance), False
            await self._in_thread(blocked.clear, table, slot.public.address)
        except OSError as error:
            logger.warning("Cannot reuse the network slot %s: %s", slot.public.address, error)
            slot.reusable = False
        if slot.reusable and len(self._ready) < _MAX_READY // self._host.worker.count:
            self._ready.append(slot)
        else:
            await self._remove(slot)

    async def _remove(self, slot: _Slot) -> None:
        await self._gate.close_proxy(slot.public.index)
        await asyncio.sleep(_REFUSING_SECONDS)
        await self._in_thread(
            self._store.remove, self._firewall.layout.slot_name(slot.public.index)
        )
        del self._descriptors[slot.public.index]
        if self._is_own(slot.public.index):  # or it came with a sandbox, from other workers
            self._free.give_back(slot.public.index)
        os.close(slot.namespace)

    async def _clear(self, slot: _Slot) -> None:
        for seconds in _LINK_WAITS:
            await asyncio.sleep(seconds)
            if await self._in_thread(partial(slots.clear, slot.namespace, force=False)):
                return
        await self._in_thread(partial(slots.clear, slot.namespace, force=True))

    async def _keep_ready(self) -> None:
        while await self._running_low.wait():
            try:
                while len(self._ready) < _MIN_READY:
                    await self._add_slot()
            except CapacityError as error:
                logger.warning("Cannot prepare a network slot: %s", error)
            self._running_low.clear()

    async def _in_thread(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *arguments)


def _lost(words: str) -> Traffic:
    return Traffic(failures=(FailedRequest("(gate)", None, "(gate)", "outage", words),))


@asynccontextmanager
async def open_network(
    settings: Settings, host: Host, authority_seed: str, services: GateServices | None
) -> AsyncIterator[Network]:
    """Leaving the block removes nothing, since sandboxes outlive the server.

    Without `services`, no sandbox can have a recording or header rules.
    """
    access, folder = await asyncio.to_thread(find_access, settings, host.home), network_folder(host)
    for finding in access.findings if host.worker.is_main else ():
        if finding.level == "ok":
            logger.info("%s", finding.message)
        else:
            logger.warning("%s: %s", finding.message, finding.cure)
    bundle = await asyncio.to_thread(certificates.host_bundle, Path("/"))
    trusted = Authority(authority_seed).certificate(), access.extra_certificates, bundle
    own_socket = folder / "server.socket"
    for_gate = gate_settings(settings, access, host.home, authority_seed, own_socket)
    async with AsyncExitStack() as stack:
        try:
            store = stack.enter_context(closing(await asyncio.to_thread(NamespaceStore, folder)))
            listener = (
                stack.enter_context(listening_at(own_socket)) if host.worker.is_main else None
            )
        except OSError as error:
            raise _setup_error(error) from error
        if services and listener:
            serving = await stack.enter_async_context(aclosing(Tasks()))
            serving.spawn(serve_gate(listener, services))
        gate, setup = (
            GateClient(host, folder, for_gate),
            GuestSetup(access.resolv_conf, *trusted),
        )
        network = LinuxNetwork(settings.network, host, access, store, gate, setup)
        stack.push_async_callback(network.close)
        yield network


def _setup_error(error: OSError) -> SetupError:
    return SetupError(f"cannot set up the sandboxes' network ({error}): run `aenv doctor`")
