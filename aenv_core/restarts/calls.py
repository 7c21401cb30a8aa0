"""The request that the present task serves, for code that has more to tell the ledger."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Protocol


class Call(Protocol):
    """Once its reply is complete, all of these do nothing."""

    was_cut: bool
    """Its gateway has gone, though its client had not left."""

    def concern(self, sandbox_id: str) -> None:
        """That sandbox is disturbed if a restart cuts this call."""

    def outlast(self) -> AbstractContextManager[None]:
        """Its sandboxes are disturbed by any restart before the block ends."""

    def follow_command(self, pid: int) -> None:
        """The reply carries this command's output from now on. 0 takes that back."""

    def expect_piece(self, position: int) -> None:
        """The reply's next piece carries the output up to there."""

    async def flush(self) -> bool:
        """Wait until the kernel has the reply so far. False if it never will."""


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)
"""None for a client that speaks TLS to a node, whose connection nobody can take over."""


def concern(sandbox_id: str) -> None:
    if call := current_call.get():
        call.concern(sandbox_id)


def outlasting_its_call() -> AbstractContextManager[None]:
    call = current_call.get()
    return call.outlast() if call else nullcontext()
