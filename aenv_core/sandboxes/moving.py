"""Takes sandboxes off this node: to another through the store, or to disk before a stop."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aenv_core.catalog import ownership
from aenv_core.model.errors import AenvError, CapacityError, ConflictError
from aenv_core.model.sandbox import Tier
from aenv_core.sandboxes.custody import Custody
from aenv_core.sandboxes.resident import Resident
from aenv_core.sandboxes.roster import Roster
from aenv_core.sandboxes.switching import Switching
from aenv_core.sandboxes.tiers import Tiers

_LOOK_SECONDS = 0.02

logger = logging.getLogger(__name__)


class Moving:
    def __init__(
        self, roster: Roster, custody: Custody, tiers: Tiers, switching: Switching
    ) -> None:
        self._roster = roster
        self._custody = custody
        self._tiers = tiers
        self._switching = switching

    @staticmethod
    @contextmanager
    def visiting(resident: Resident) -> Iterator[None]:
        resident.visitors += 1
        try:
            yield
        finally:
            resident.visitors -= 1

    async def take_in(self, sandbox_id: str) -> None:
        """Adopt it if it has no node. A displaced one resumes, or goes back if there is no room."""

        async def adopt_and_resume() -> None:
            resident = await self._custody.adopt(sandbox_id)
            if not resident or resident.departure:
                return
            try:
                await self._switching.bring_back(resident)
            except CapacityError:
                await self._hand_over(resident, displace=False)
                raise
            except AenvError:
                self._custody.keep_bringing_back(resident)

        await self._roster.operations.finish(adopt_and_resume())

    async def let_go(self, sandbox_id: str) -> None:
        """Leave a paused sandbox in the store, for any node."""
        await self._hand_over(await self._custody.find_as_is(sandbox_id), displace=False)

    async def _displace(self, resident: Resident) -> None:
        await self._roster.operate(
            resident, lambda: self._switching.freeze(resident, True, displace=True)
        )

    async def _hand_over(self, resident: Resident, *, displace: bool) -> None:
        async def release() -> None:
            if resident.instance:
                raise ConflictError(f"sandbox {resident.record.id} was resumed meanwhile")
            await self._roster.run(ownership.release, resident.record.id, resident.epoch)
            self._roster.disown(resident)

        async def depart() -> None:
            try:
                if displace:
                    await self._displace(resident)
                await self._tiers.reach(resident, Tier.STORE)
                await self._roster.operate(resident, release)
            finally:
                resident.departure = None
                self._custody.keep_bringing_back(resident)

        if not resident.departure:
            resident.departure = self._roster.operations.keep(depart())
        await asyncio.shield(resident.departure)

    async def evacuate(self, grace_seconds: float) -> dict[str, str]:
        """Hand over all that are here now. Gives, by id, why some could not go.

        A move cuts the requests in flight, so a busy sandbox has that long to fall idle.
        """
        waiting = dict.fromkeys(sorted(self._roster.all(), key=lambda each: not each.running))
        deadline = time.monotonic() + grace_seconds
        failures: dict[str, str] = {}

        async def move_some() -> None:
            while waiting:
                resident = next((each for each in waiting if not each.visitors), None)
                if not resident and time.monotonic() < deadline:
                    await asyncio.sleep(_LOOK_SECONDS)
                    continue
                del waiting[resident := resident or next(iter(waiting))]
                try:
                    await self._hand_over(resident, displace=True)
                except AenvError as error:
                    if not resident.has_ended:
                        logger.warning("Cannot move sandbox %s: %s", resident.record.id, error)
                        failures[resident.record.id] = str(error)

        # Few at a time, since each is out of service until it has been stored.
        await asyncio.gather(*(move_some() for _ in range(2 * len(os.sched_getaffinity(0)))))
        return failures

    async def save_all(self) -> None:
        """For a stop that takes their machines along. The next start resumes those that ran."""

        async def save(resident: Resident) -> None:
            try:
                await self._displace(resident)
                await self._tiers.reach(resident, Tier.LOCAL)
            except AenvError as error:
                if not resident.has_ended:
                    logger.error("Cannot save sandbox %s: %s", resident.record.id, error)

        self._custody.is_stopping = True
        if unsaved := [resident for resident in self._roster.all() if resident.instance]:
            logger.info("Saving sandboxes: %d", len(unsaved))
        await asyncio.gather(*map(save, unsaved))
