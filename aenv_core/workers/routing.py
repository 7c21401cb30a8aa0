"""`Sandboxes` for a worker's frontends: each call goes to the worker that owns the sandbox."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import UnavailableError
from aenv_core.model.sandbox import Sandbox, SandboxRequest
from aenv_core.node import Node
from aenv_core.peers.calls import Peers
from aenv_core.peers.lines import WorkerLostError
from aenv_core.peers.stages import Stage
from aenv_core.restarts.handover import Interruption
from aenv_core.workers.cutting import cut_client

_READS = ("get", "find", "samples", "log", "record", "changes", "ping", "wait_for_tier")
"""If the owner is lost during one of these, its replacement is asked, and nothing is disturbed."""
_BY_SECOND_ARGUMENT = (
    *("get", "set_timeout", "set_retention", "samples", "log", "record", "set_phase", "changes"),
    *("set_egress", "pause", "ping", "wait_for_tier", "resume", "snapshot", "fork", "rollback"),
    *("kill", "save_volumes"),
)
"""The methods of `Sandboxes` that take an owner and a sandbox's id."""
# A create stays with the worker that has the client's connection, unless that has far more.
_UNEVEN_SHARE, _UNEVEN_COUNT = 1.25, 4


class SandboxRouter:
    def __init__(self, node: Node, peers: Peers, tasks: Tasks) -> None:
        self._own = own = node.sandboxes
        self._peers = peers
        self._tasks = tasks
        for name in (*_BY_SECOND_ARGUMENT, "create", "find"):
            peers.offer(f"sandboxes.{name}", getattr(own, name))
        peers.offer("interruptions", own.ownership.note_interruptions)
        self.sandboxes = cast(Sandboxes, own if peers.worker.count == 1 else _Routed(self, own))

    async def create(self, owner: str, request: SandboxRequest) -> Sandbox:
        counts, chosen = self._own.machines_by_worker(), self._peers.worker.number
        emptiest = min(self._peers.present_others(), key=counts.__getitem__, default=chosen)
        if counts[chosen] > counts[emptiest] * _UNEVEN_SHARE + _UNEVEN_COUNT:
            chosen = emptiest
        try:
            return cast(Sandbox, await self._peers.call(chosen, "sandboxes.create", owner, request))
        except WorkerLostError:
            await cut_client()
            raise

    async def call(self, name: str, sandbox_id: str, /, *args: object, **kwargs: object) -> Any:
        """Call the handler of that name on the sandbox's worker."""
        peers, has_line = self._peers, False
        if (number := peers.worker.owner_of(sandbox_id)) == peers.worker.number:
            return await peers.call(number, name, *args, **kwargs)
        if name.removeprefix("sandboxes.") in _READS:
            return await peers.call_surely(number, name, *args, **kwargs)
        try:
            async with peers.line_to(number) as line:
                has_line = True
                return await peers.call_on(line, name, *args, **kwargs)
        except WorkerLostError:
            await self.report({sandbox_id: Interruption(lost_a_call=True)})
            await cut_client()
            raise
        except (asyncio.CancelledError, UnavailableError):
            if not has_line and peers.stages.of(number) == Stage.ABSENT:
                self.report_later({sandbox_id: Interruption(lost_a_call=True)})
            raise

    async def report(self, interruptions: Mapping[str, Interruption]) -> None:
        """Have each sandbox's worker, or its replacement, record what has been cut."""
        worker = self._peers.worker

        async def tell(number: int) -> None:
            own = {
                name: each
                for name, each in interruptions.items()
                if worker.owner_of(name) == number
            }
            while self._peers.stages.of(0) < Stage.STOPPING:
                with suppress(UnavailableError):
                    await self._peers.call(number, "interruptions", own)
                    return

        async def tell_all() -> None:
            await asyncio.gather(*map(tell, set(map(worker.owner_of, interruptions))))

        await self._tasks.finish(tell_all())

    def report_later(self, interruptions: Mapping[str, Interruption]) -> None:
        self._tasks.spawn(self.report(interruptions))

    def note_lost_call(self, sandbox_ids: set[str]) -> None:
        own = set(filter(self._peers.worker.owns, sandbox_ids))
        self._own.note_lost_call(own)
        if others := sandbox_ids - own:
            self.report_later({name: Interruption(lost_a_call=True) for name in others})


class _Routed:
    """The other methods are the worker's own: they read the catalog, or enter its own sandboxes."""

    def __init__(self, router: SandboxRouter, own: object) -> None:
        self._router = router
        self._own = own
        self.create = router.create

    async def find(self, sandbox_id: str) -> Any:
        return await self._router.call("sandboxes.find", sandbox_id, sandbox_id)

    def _call(
        self, name: str, /, owner: str, sandbox_id: str, *args: object, **kwargs: object
    ) -> Awaitable[Any]:
        return self._router.call(name, sandbox_id, owner, sandbox_id, *args, **kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _BY_SECOND_ARGUMENT:
            return partial(self._call, f"sandboxes.{name}")
        return cast(Callable[..., Any], getattr(self._own, name))


@dataclass(frozen=True)
class RoutedPlatform:
    """The node's `Platform`, with the sandboxes of all its workers."""

    _node: Node
    sandboxes: Sandboxes

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)
