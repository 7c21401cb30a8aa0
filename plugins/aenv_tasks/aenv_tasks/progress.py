"""Where jobs, which are builds and episodes, report their progress, warnings and output."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from aenv_client.cli.lists import Tally
from aenv_core.host.terminal import one_line
from aenv_tasks.task import Warn

LONG_LIST = 20


@dataclass(frozen=True)
class JobLog:
    show: Callable[[str], None]
    """Sets the job's line in the progress display."""
    warn: Warn
    log_folder: Path | None

    async def save(self, name: str, log: str) -> None:
        """Save a log, if the user gave `--logs`."""
        if self.log_folder:
            await asyncio.to_thread(_write, self.log_folder / f"{name}.log", log)


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


class ProgressDisplay:
    """The jobs that are under way, shown on a terminal. A log gets a long list's count."""

    def __init__(self, total: int) -> None:
        self._tally = Tally(total, "tasks")
        self._is_logged = False
        self._rows: dict[str, str] = {}

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        console = Console(stderr=True)
        if not console.is_terminal:
            self._is_logged = True
            yield
            return
        with Live(
            console=console, get_renderable=self._render, transient=True, redirect_stdout=False
        ):
            yield

    @contextlib.contextmanager
    def row(self, title: str) -> Iterator[Callable[[str], None]]:
        """A line for one job. Yields the function that sets the line's text."""

        def show(text: str) -> None:
            self._rows[title] = text

        show("")
        try:
            yield show
        finally:
            del self._rows[title]

    def advance(self, *, has_failed: bool) -> None:
        self._tally.add(has_failed=has_failed)
        if self._is_logged and self._tally.total > LONG_LIST:
            self._tally.report()

    def say(self, line: str) -> None:
        """For a log. A terminal shows the same in the job's row."""
        if self._is_logged:
            click.echo(one_line(line), err=True)

    def _render(self) -> RenderableType:
        grid = Table.grid(padding=(0, 2), expand=True)
        grid.add_column(no_wrap=True)
        grid.add_column(no_wrap=True, ratio=1)
        bar = ProgressBar(total=self._tally.total, completed=self._tally.done, width=40)
        grid.add_row(str(self._tally), bar)
        # A copy, because rich draws from a thread of its own.
        for title, text in self._rows.copy().items():
            grid.add_row(Text(one_line(title)), Text(one_line(text), style="dim"))
        return grid
