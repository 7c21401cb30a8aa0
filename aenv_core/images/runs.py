"""Divides an image's layers into *runs*: neighbouring layers that become one disk."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from aenv_core.images.manifest import Layer

RUN_FORMAT = 1
"""Part of every run's key. Raise this number if the same layers come to give another disk."""
# Images that differ in a run's last layer each store the layers before it, but never those after.
_WEIGHT_OF_UPPER_RUN = 1 / 8


@dataclass(frozen=True)
class Run:
    """A run's disk fits on any disks that hold the layers below it, however those are divided."""

    key: str
    """Covers the run's layers, all layers below them, and the place that they came from."""
    layers: Sequence[Layer]


def plan_runs(layers: Sequence[Layer], origin: str, limit: int) -> list[Run]:
    """At most `limit` runs, from the bottom up. Each layer is a run, if there are few enough.

    `origin` is in the keys because any server can claim to have the digests of another's layers.
    """
    chain, chains = hashlib.sha256(f"{RUN_FORMAT} {origin}".encode()), []
    for layer in layers:
        chain.update(f" {layer.digest} {layer.diff_id}".encode())
        chains.append(chain.hexdigest())
    bounds = _bounds([layer.size for layer in layers], limit)
    return [Run(f"{chains[end - 1]}.{start}", layers[start:end]) for start, end in pairwise(bounds)]


def _bounds(sizes: Sequence[int], limit: int) -> list[int]:
    """Joins small runs first, and low ones, since related images mostly differ near their tops."""
    bounds, totals = list(range(len(sizes) + 1)), list(sizes)

    def cost_of_joining(upper: int) -> float:
        size = totals[upper - 1] + totals[upper] * _WEIGHT_OF_UPPER_RUN
        return size / (len(sizes) - bounds[upper])

    while len(totals) > limit:
        upper = min(range(1, len(totals)), key=cost_of_joining)
        totals[upper - 1 : upper + 1] = [totals[upper - 1] + totals[upper]]
        del bounds[upper]
    return bounds
