"""What an operator manages. An `owner` who is no admin gets PermissionDeniedError."""

from collections.abc import Sequence
from typing import Protocol

from aenv_core.model.keys import ApiKey, Limits
from aenv_core.model.node import NodeMode, NodeStatus


class Keys(Protocol):
    """An unknown name raises NotFoundError. A secret is given once, and only its hash is kept."""

    async def list(self, owner: str) -> Sequence[ApiKey]:
        """By name, without the server's own. Whoever is no admin gets just their own."""

    async def create(
        self, owner: str, name: str, limits: Limits, *, is_admin: bool = False
    ) -> tuple[ApiKey, str]:
        """Raises AlreadyExistsError, also for the name of a revoked key."""

    async def set_limits(self, owner: str, name: str, limits: Limits) -> ApiKey:
        """What runs already is left alone."""

    async def revoke(self, owner: str, name: str) -> ApiKey:
        """What it owns stays."""

    async def rotate(self, owner: str, name: str) -> tuple[ApiKey, str]:
        """Replace its secret. A revoked key is valid again."""


class Nodes(Protocol):
    """An unknown node raises NotFoundError. Only a gateway changes nodes: UnsupportedError."""

    async def list(self, owner: str) -> Sequence[NodeStatus]:
        """By id."""

    async def get(self, owner: str, node_id: str) -> NodeStatus: ...

    async def set_mode(self, owner: str, node_id: str, mode: NodeMode) -> NodeStatus:
        """It outlasts the node's restarts. A drain goes on after this has returned."""

    async def remove(self, owner: str, node_id: str) -> None:
        """Forget a lost node, and what only it holds. Raises ConflictError for any other."""
