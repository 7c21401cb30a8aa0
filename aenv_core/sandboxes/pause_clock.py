"""Keeps a pause from counting against a sandbox's programs.

Under every VMM, the clocks and timers of a frozen machine run on. Only a save stops them. So a
sandbox with programs stays frozen for no more than `pause.counted_seconds`, if it can be saved.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from aenv_core.model.errors import AenvError
from aenv_core.model.machine import Capabilities
from aenv_core.model.sandbox import Pause
from aenv_core.sandboxes.resident import Resident


@dataclass(frozen=True)
class Overdue:
    """A sandbox has been frozen for too long with its programs."""

    obstacle: str | None
    """Why it is not to be saved for that."""


def seconds_of(pause: Pause) -> float:
    return (datetime.now(UTC) - pause.since).total_seconds()


class PauseClock:
    def __init__(self, counted_seconds: float, capabilities: Capabilities) -> None:
        self.counted_seconds = counted_seconds
        self._capabilities = capabilities

    async def when_due(self, resident: Resident) -> Overdue | None:
        """For a sandbox whose time is up. None if it has no programs that could notice."""
        instance, pause = resident.instance, resident.record.pause
        with suppress(AenvError):  # its machine has ended
            if instance and pause and (usage := await instance.machine.usage()).has_programs:
                if usage.has_connections:
                    return Overdue("a restore would have reset its connections to the outside")
                return Overdue(pause.problem or self._capabilities.cannot_save_memory)
        return None

    async def at_resume(self, resident: Resident) -> Overdue | None:
        """For one that is still frozen, as when many saves were due or the server was down."""
        pause = resident.record.pause
        if not pause or seconds_of(pause) <= self.counted_seconds:
            return None
        overdue = await self.when_due(resident)
        if overdue and not overdue.obstacle and not self._capabilities.rewinds_clocks:
            return Overdue("it was not saved in time")
        return overdue
