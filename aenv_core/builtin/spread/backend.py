"""Ranks nodes by load."""

from collections.abc import Sequence
from contextlib import nullcontext

from pydantic import BaseModel

from aenv_core.interfaces.provider import Host, Provider
from aenv_core.interfaces.scheduler import Scheduler
from aenv_core.model.node import NodeReport, Placement


class SpreadSettings(BaseModel):
    pass


class SpreadScheduler:
    def rank(self, placement: Placement, nodes: Sequence[NodeReport]) -> Sequence[NodeReport]:
        fitting = [node for node in nodes if node.can_take(placement)]
        return sorted(fitting, key=lambda node: (_load(node), -node.free_memory_mb, node.id))


def _load(node: NodeReport) -> float:
    """The share in use of whichever will run out first: slots or memory."""
    return max(node.sandboxes / node.max_sandboxes, 1 - node.free_memory_mb / node.memory_mb)


PROVIDER: Provider[SpreadSettings, Host, Scheduler] = Provider(
    api_version=1,
    settings=SpreadSettings,
    open=lambda settings, host: nullcontext(SpreadScheduler()),
)
