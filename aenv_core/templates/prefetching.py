"""Fetches templates and images to this node before their sandboxes are asked for."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from aenv_core.host.tasks import Tasks
from aenv_core.model.errors import AenvError, CapacityError
from aenv_core.model.template import Prefetch

_MAX_PENDING = 10_000
# Long enough for a client that polls to learn the result. A later batch then fetches anew.
_RESULT_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Prefetcher:
    """Runs in the main worker. Each key has its own queue, so no key waits for another's batch."""

    _node: str
    _at_once: int
    _tasks: Tasks
    _fetch: Callable[[str, str], Awaitable[None]]
    """Takes an owner and a name."""

    def __post_init__(self) -> None:
        self._results: dict[str, dict[str, Prefetch]] = defaultdict(dict)
        self._slots: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(self._at_once)
        )

    async def add(self, owner: str, names: Sequence[str]) -> Sequence[Prefetch]:
        results = self._results[owner]
        new = [name for name in dict.fromkeys(names) if name not in results]
        pending = sum(each.state == "pending" for each in results.values())
        if pending + len(new) > _MAX_PENDING:
            raise CapacityError(f"a key has at most {_MAX_PENDING} names waiting to be fetched")
        for name in new:
            results[name] = Prefetch(name, "pending", (self._node,))
            self._tasks.spawn(self._run(owner, name))
        return [results[name] for name in names]

    async def _run(self, owner: str, name: str) -> None:
        results, problem = self._results[owner], None
        try:
            async with self._slots[owner]:
                await self._fetch(owner, name)
        except AenvError as error:
            problem = str(error)
        except Exception:
            logger.exception("Fetching %r ahead failed", name)
            problem = "internal error: the server's log has the details"
        results[name] = Prefetch(name, "failed" if problem else "ready", (self._node,), problem)
        asyncio.get_running_loop().call_later(_RESULT_SECONDS, results.pop, name)
