"""Starts a group's members, and joins them. A start that fails ends all that it has made."""

import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial

from aenv_core.guest.client import Guest, RequiredFile
from aenv_core.interfaces.vmm import MemberMachine
from aenv_core.machines import layouts
from aenv_core.machines.boot_files import HOSTS
from aenv_core.machines.group import InstanceGroup, all_finished
from aenv_core.machines.instance import Instance
from aenv_core.machines.instances import Instances, StartingDisks, StartTerms
from aenv_core.model.errors import AenvError, UnsupportedError
from aenv_core.model.group import Layout, Mount, address_of
from aenv_core.model.machine import Membership, Resources
from aenv_core.model.network import Egress
from aenv_core.model.snapshot import Snapshot

Filler = Callable[[Guest, str], Awaitable[None]]
"""Writes a new volume's files to that folder of the guest."""

# In a tmpfs, so that the folder leaves no trace on the disk.
_FILLING_FOLDER = "/dev/.aenv-volume"


@dataclass(frozen=True)
class NewGroup:
    """What a group needs that is made from templates, and not from a group's snapshot."""

    templates: Sequence[Snapshot]
    fillers: Mapping[str, Filler]
    """By volume. The others are filled from the members' images."""


@dataclass(eq=False, repr=False)
class GroupStart:
    _instances: Instances
    _snapshot: Snapshot
    _sizes: Sequence[Resources]
    _terms: StartTerms

    def __post_init__(self) -> None:
        assert self._snapshot.group
        self._layouts: Sequence[Layout] = self._snapshot.group.layouts
        self._indexes = range(len(self._layouts))

    def _terms_of(self, index: int) -> StartTerms:
        egress = layouts.egress_of(self._layouts, index, self._terms.egress or Egress())
        return replace(self._terms, egress=egress)

    async def boot(
        self,
        parts: Sequence[Snapshot],
        start: Callable[[Snapshot, Resources, StartTerms], Awaitable[Instance]],
        new: NewGroup | None,
    ) -> InstanceGroup:
        """Start each member as a sandbox of its own would, and then give it its place."""

        async def start_and_join(index: int) -> Instance:
            member = await start(parts[index], self._sizes[index], self._terms_of(index))
            started.append(member)
            await self._join(index, member)
            return member

        async with self._ending_on_failure() as started:
            members = await all_finished(map(start_and_join, self._indexes))
            await self._link(members)
            if new:
                await self._fill_volumes(members, new.fillers)
            for index, member in enumerate(members):
                await self._mount_all(index, members)
                if partners := layouts.partners(self._layouts, index):
                    await member.guest.share_ports(address_of(index), map(address_of, partners))
            return InstanceGroup(members, self._snapshot, self._instances.network)

    async def restore(self) -> InstanceGroup:
        """Restore every member frozen, and only then let any run."""
        instances, parts = self._instances, self._snapshot.parts()

        async def launch(index: int, disks: Sequence[StartingDisks]) -> Instance:
            holders = layouts.holders(self._layouts, index)
            volumes = {name: disks[holder].private for name, holder in holders.items()}
            membership = Membership(address_of(index), volumes)
            member = await instances.launch(disks[index], self._terms_of(index), membership)
            started.append(member)
            return member

        async with self._ending_on_failure() as started, AsyncExitStack() as unused:
            holds = [await unused.enter_async_context(AsyncExitStack()) for _ in parts]
            # All disks first, since a member's volumes may lie on any of them.
            disks = await all_finished(map(instances.prepare, parts, self._sizes, holds))
            members = await all_finished(launch(index, disks) for index in self._indexes)
            await self._link(members)
            await all_finished(member.thaw() for member in members)
            await all_finished(map(instances.greet, members))
            return InstanceGroup(members, self._snapshot, instances.network)

    @asynccontextmanager
    async def _ending_on_failure(self) -> AsyncIterator[list[Instance]]:
        started: list[Instance] = []
        try:
            yield started
        except BaseException:
            for member in started:
                self._instances.end(member)
            raise

    async def _link(self, members: Sequence[Instance]) -> None:
        slots = [member.slot for member in members]
        await self._instances.network.link(slots, layouts.links(self._layouts))

    def _machine(self, member: Instance) -> MemberMachine:
        if not isinstance(member.machine, MemberMachine):
            raise UnsupportedError(f"the {self._instances.vmm_name} backend runs no groups")
        return member.machine

    async def _join(self, index: int, member: Instance) -> None:
        hostname = layouts.hostname_of(self._layouts[index])
        await self._machine(member).join(address_of(index), hostname)
        hosts = HOSTS + layouts.hosts_lines(self._layouts, index)
        files = {"/etc/hosts": hosts, "/etc/hostname": f"{hostname}\n"}
        await member.guest.ensure_files(
            [RequiredFile(p, text.encode()) for p, text in files.items()]
        )

    async def _fill_volumes(
        self, members: Sequence[Instance], fillers: Mapping[str, Filler]
    ) -> None:
        held = (layouts.holders(self._layouts, index).items() for index in self._indexes)
        for volume, index in dict.fromkeys(pair for pairs in held for pair in pairs):
            holder, machine = members[index], self._machine(members[index])
            fill = fillers.get(volume) or partial(self._fill_from_images, members, volume)
            await machine.mount(Mount(_FILLING_FOLDER, volume), holder.disk)
            await fill(holder.guest, _FILLING_FOLDER)
            await machine.unmount(_FILLING_FOLDER)

    async def _fill_from_images(
        self, members: Sequence[Instance], volume: str, holder: Guest, folder: str
    ) -> None:
        """As under Docker: the first image with files at the mount's path gives them."""
        for layout, member, size in zip(self._layouts, members, self._sizes, strict=True):
            for mount in layout.mounts:
                if mount.volume != volume or mount.subpath or not mount.fills_volume:
                    continue
                found = await member.guest.files.find(mount.path)
                if found and stat.S_ISDIR(found.mode):
                    files = member.guest.pack([(f"{mount.path}/.", folder)], size.disk_mb)
                    await holder.files.unpack(files, "0", keep_owners=True, update_folders=True)
                    if await holder.files.list_dir(folder, 1, "0"):
                        return

    async def _mount_all(self, index: int, members: Sequence[Instance]) -> None:
        layout, holders = self._layouts[index], layouts.holders(self._layouts, index)
        for mount in sorted(layout.mounts, key=lambda mount: mount.path.count("/")):
            disk = members[holders[mount.volume]].disk if mount.volume else None
            try:
                await self._machine(members[index]).mount(mount, disk)
            except AenvError as error:
                error.args = (f"the member {layout.name} cannot mount {mount.path}: {error}",)
                raise
