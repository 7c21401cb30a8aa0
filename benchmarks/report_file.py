"""The one Markdown file of a run, which its user can send to others."""

import traceback
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.privacy import scrubbed
from benchmarks.report import HEADER, Row, listing, table

_MAX_REASON = 600
_SOURCES = Path(__file__).parent


@dataclass
class Outcome:
    """What came of one measure."""

    state: str = "not run"
    remarks: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    def fail(self, error: BaseException) -> None:
        self.state = "failed"
        self.remarks.append(_explained(error))


def _explained(error: BaseException) -> str:
    """The error, and the last line of the benchmarks that it passed through."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    words = scrubbed(f"{type(error).__name__}: {error}")
    if len(words) > _MAX_REASON:  # a quoted log has the cause at its end
        words = f"{words[: _MAX_REASON // 2]} … {words[-_MAX_REASON // 2 :]}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if (source := Path(frame.filename)).parent == _SOURCES:
            return f"{words} (at {source.name}:{frame.lineno})"
    return words


@dataclass
class ReportFile:
    path: Path
    facts: dict[str, str]
    outcomes: dict[str, Outcome]
    """By measure."""
    settings: dict[str, str] = field(default_factory=dict)

    @property
    def rows(self) -> list[Row]:
        return [row for outcome in self.outcomes.values() for row in outcome.rows]

    def write(self) -> None:
        outcomes = [
            (name, each.state, len(each.rows), "; ".join(each.remarks))
            for name, each in self.outcomes.items()
        ]
        changed = list(self.settings.items())
        parts = [
            "# aenv benchmarks",
            "## The run",
            table(("Fact", "Value"), self.facts.items()),
            listing("Settings that differ from the defaults", ("Setting", "Value"), changed),
            "## Measures",
            table(("Measure", "Outcome", "Rows", "Remarks"), outcomes),
            "## Results",
            "`n` counts the samples, and p50 is their median. The ratio is aenv's median divided "
            "by that of the peer, which is another way to do the same job.",
            "\n".join([HEADER, *map(str, self.rows)]),
        ]
        self.path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
