"""Collects the figures of a run, and prints them as a table."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


def percentile(samples: Sequence[float], share: float) -> float:
    return sorted(samples)[math.ceil(share * len(samples)) - 1]


@dataclass(frozen=True)
class Row:
    measure: str
    ours: Sequence[float]
    peer: str
    theirs: Sequence[float]
    unit: str
    target: float | None = None

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def _figures(self, samples: Sequence[float]) -> str:
        # The slow tail of a rate is its low end.
        tail = (
            -percentile([-x for x in samples], 0.99) if self.is_rate else percentile(samples, 0.99)
        )
        return f"{statistics.median(samples):.4g} / {tail:.4g} {self.unit}"

    def __str__(self) -> str:
        ratio = statistics.median(self.ours) / statistics.median(self.theirs)
        verdict = ""
        if self.target:
            met = ratio >= self.target if self.is_rate else ratio <= self.target
            verdict = (
                f"{'≥' if self.is_rate else '≤'} {self.target:g}: {'met' if met else 'MISSED'}"
            )
        ours, theirs = self._figures(self.ours), self._figures(self.theirs)
        cells = (self.measure, len(self.ours), ours, self.peer, theirs, f"{ratio:.2f}", verdict)
        return f"| {' | '.join(map(str, cells))} |"


HEADER = (
    "| Measure | n | aenv p50 / p99 | Peer | Peer p50 / p99 | Ratio | Target |\n" + "|---" * 7 + "|"
)
