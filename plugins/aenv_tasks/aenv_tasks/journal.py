"""Where a build or an episode tells what it does."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from aenv_tasks.task import Warn


@dataclass(frozen=True)
class Journal:
    doing: Callable[[str], None]
    warn: Warn
    log_folder: Path | None

    async def keep(self, name: str, log: str) -> None:
        """Save a log, if the user asked for them."""
        if self.log_folder:
            await asyncio.to_thread(_write, self.log_folder / f"{name}.log", log)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
