"""The instances of a group's members, which their sandbox treats as it would one instance."""

import asyncio
import shutil
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from aenv_core.machines import layouts
from aenv_core.machines.instance import Instance
from aenv_core.model.errors import AenvError, SaveLaterError
from aenv_core.model.group import Layout
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress
from aenv_core.model.record import Ending
from aenv_core.model.snapshot import Snapshot
from aenv_core.network.interface import Network

T = TypeVar("T")
SaveTarget = tuple[Path, Path | None, Mapping[str, Path]]
"""The arguments of `Instance.save`."""

_OBSTACLE_PAUSES = (0.005, 0.02, 0.05, 0.25)


async def all_finished(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run the calls at once. An error is raised only when none of them is under way any more."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


@dataclass(eq=False, repr=False)
class InstanceGroup:
    """`Instance` describes the attributes and the methods."""

    members: Sequence[Instance]
    snapshot: Snapshot
    _network: Network

    def __post_init__(self) -> None:
        assert self.snapshot.group
        self.layouts = self.snapshot.group.layouts
        self.origin_id = self.snapshot.id
        self.started_by = self.members[0].started_by

    def _named(self) -> Iterable[tuple[Layout, Instance]]:
        return zip(self.layouts, self.members, strict=True)

    @property
    def lost(self) -> str | None:
        return next((_in(layout, each.lost) for layout, each in self._named() if each.lost), None)

    @property
    def ending(self) -> Ending:
        return next((each.ending for each in self.members if each.lost), Ending.CRASHED)

    @property
    def storage_error(self) -> str | None:
        return next(filter(None, (each.storage_error for each in self.members)), None)

    def watch(
        self,
        on_lost: Callable[[Ending, str], None] | None,
        on_storage_error: Callable[[str], None] | None = None,
    ) -> None:
        def report(layout: Layout, ending: Ending, cause: str) -> None:
            assert on_lost
            on_lost(ending, _in(layout, cause))

        for layout, member in self._named():
            member.watch(partial(report, layout) if on_lost else None, on_storage_error)

    async def set_egress(self, egress: Egress) -> None:
        await all_finished(
            member.set_egress(layouts.egress_of(self.layouts, index, egress))
            for index, member in enumerate(self.members)
        )

    async def resize(self, resources: Resources) -> None:
        await self.members[0].resize(resources)

    async def freeze(self, ending: AenvError | None = None) -> None:
        await all_finished(member.freeze(ending) for member in self.members)

    async def thaw_or_lose(self) -> None:
        await all_finished(member.thaw_or_lose() for member in self.members)

    async def save(self, targets: Sequence[SaveTarget]) -> list[Mapping[str, str]]:
        """All members are frozen before any is saved."""
        if self.members[0].is_frozen:
            await self.freeze()  # an earlier save may have failed while a member ran briefly
            return await self._save_frozen(targets)
        await all_finished(member.flush() for member in self.members)
        try:
            await self.freeze()
            return await self._save_frozen(targets)
        finally:
            await self.thaw_or_lose()

    async def _save_frozen(self, targets: Sequence[SaveTarget]) -> list[Mapping[str, str]]:
        for seconds in _OBSTACLE_PAUSES:
            try:
                return await self._save_apart(targets)
            except SaveLaterError:
                await asyncio.to_thread(_clear, targets)
            await all_finished(member.run_briefly(seconds) for member in self.members)
        return await self._save_apart(targets)

    async def _save_apart(self, targets: Sequence[SaveTarget]) -> list[Mapping[str, str]]:
        """A frozen member's kernel still acknowledges data, which its finished save would lack."""
        slots = [member.slot for member in self.members]
        saves = [partial(m.save, *target) for m, target in zip(self.members, targets, strict=True)]
        try:
            await self._network.set_passing(slots, False)
            if layouts.shares_volumes(self.layouts):  # one member's save may write to a volume
                return [await save() for save in saves]
            return await all_finished(save() for save in saves)
        finally:
            try:
                await self._network.set_passing(slots, True)
            except AenvError as error:
                self.members[0].lose(str(error))

    def abandon(self, error: AenvError | None = None) -> None:
        for member in self.members:
            member.abandon(error)


Machines = Instance | InstanceGroup
"""What a sandbox runs on."""


def _in(layout: Layout, cause: str) -> str:
    return f"in its member {layout.name}: {cause}"


def _clear(targets: Sequence[SaveTarget]) -> None:
    for disk, memory, _ in targets:
        disk.unlink(missing_ok=True)
        if memory:
            shutil.rmtree(memory)
            memory.mkdir()
