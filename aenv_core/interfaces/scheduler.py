"""The scheduler role."""

from collections.abc import Sequence
from typing import Protocol

from aenv_core.model.node import NodeReport, Placement


class Scheduler(Protocol):
    def rank(self, placement: Placement, nodes: Sequence[NodeReport]) -> Sequence[NodeReport]:
        """The nodes that can take the sandbox, best first. A pure function."""
