"""The order in which a node's workers start and stop.

The main worker opens the node first and closes it last, since the others depend on it. Nobody
serves clients until every worker has recorded what the restart has cut.
"""

import asyncio
import logging
import os
import select
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, replace

from aenv_core.host.tasks import poll_until
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.model.worker import Worker
from aenv_core.peers.calls import Peers
from aenv_core.peers.stages import Stage
from aenv_core.plugins.vmm_choice import VmmOffer
from aenv_core.restarts.earlier_workers import add_others, other_keepers
from aenv_core.restarts.handover import Handover
from aenv_core.restarts.keeper import KeptSockets, SocketKeeper
from aenv_core.settings.schema import Settings
from aenv_core.workers.routing import SandboxRouter
from aenv_core.workers.supervisor import other_workers

# A worker keeps about two cores busy with sandboxes' starts, and the sandboxes need cores too.
_CORES_FOR_EACH, _MAX_BY_DEFAULT = 4, 16
_SERVED_SECONDS = 20

logger = logging.getLogger(__name__)


def count_workers(settings: Settings, vmm: VmmOffer) -> int:
    if vmm.provider.runs_in_workers:
        by_cores = len(os.sched_getaffinity(0)) // _CORES_FOR_EACH
        # Each worker takes two of PostgreSQL's connections, of which there are 100 by default.
        most = 1 if settings.cluster.catalog_url else _MAX_BY_DEFAULT
        return settings.workers or min(max(by_cores, 1), most)
    if (settings.workers or 1) > 1:
        raise SetupError(f"the vmm {vmm.name!r} runs in one worker only: set workers to 1")
    return 1


@dataclass(frozen=True)
class WorkerLife:
    """One worker's part in the start and the stop."""

    host: Host
    handover: Handover
    peers: Peers
    _listener: socket.socket | None = None
    _supervisor: int | None = None
    """A pidfd, which only the main worker has."""

    async def wait_for_main(self) -> None:
        stages = self.peers.stages
        await poll_until(lambda: self.host.worker.is_main or stages.of(0) >= Stage.RECOVERED)

    @asynccontextmanager
    async def answering(self, router: SandboxRouter) -> AsyncIterator[None]:
        """Answer the other workers. For the main one, the block begins once all have recovered."""
        worker, stages = self.host.worker, self.peers.stages
        if self._listener:
            self.peers.start_answering(self._listener)
        stages.reach(Stage.RECOVERED)
        if worker.is_replacement:
            cuts = self.handover.restart.interruptions
            await router.report({name: cuts[name] for name in cuts if not worker.owns(name)})
        elif worker.is_main:
            await poll_until(lambda: Stage.ABSENT not in stages.all() or self._is_alone())
            if Stage.ABSENT in stages.all() and self._is_alone():
                raise SetupError("a worker has failed to start: the lines above say why")
            for keeper in other_keepers(self.host, worker.count):
                await asyncio.to_thread(keeper.stop)
        with self._watching_supervisor():
            yield

    @contextmanager
    def _watching_supervisor(self) -> Iterator[None]:
        def on_end(supervisor: int) -> None:
            loop.remove_reader(supervisor)
            if self.peers.stages.of(0) < Stage.STOPPING:
                # Only a process without threads can fork workers. No sandbox ends with us.
                logger.critical("The workers' supervisor has been killed; start the server again")
                os._exit(1)

        loop = asyncio.get_running_loop()
        with ExitStack() as stack:
            if self._supervisor is not None:
                loop.add_reader(self._supervisor, on_end, self._supervisor)
                stack.callback(loop.remove_reader, self._supervisor)
            yield

    def _is_alone(self) -> bool:
        if self._supervisor is None:
            return self.host.worker.count == 1
        ended = select.poll()
        ended.register(self._supervisor)
        return bool(ended.poll(0))

    async def finish_serving(self) -> None:
        """Returns once no worker has a client's request for this one."""
        stages = self.peers.stages
        stages.reach(Stage.SERVED)
        await poll_until(lambda: stages.have_present_reached(Stage.SERVED), _SERVED_SECONDS)

    async def begin_closing(self) -> None:
        """The other workers wait here for the main one, which may be draining the node."""
        stages = self.peers.stages
        if not self.host.worker.is_main and stages.of(0) >= Stage.STOPPING:
            await poll_until(lambda: stages.of(0) >= Stage.CLOSING)
        stages.reach(Stage.CLOSING)

    async def outlast_others(self) -> None:
        if self.host.worker.is_main:
            await poll_until(self._is_alone)


@contextmanager
def as_main_worker(
    count: int,
    host: Host,
    keeper: SocketKeeper,
    kept: KeptSockets,
    wait_seconds: float,
    run_other: Callable[[WorkerLife], None],
) -> Iterator[WorkerLife]:
    """Fork the other workers, which call `run_other`. Call this before any thread starts."""
    handover = Handover(keeper, kept)
    add_others(handover.restart, host, count)
    if count == 1:
        yield WorkerLife(host, handover, Peers())
        return

    def close_own() -> None:
        keeper.close()
        replace(kept, listener=None).close_sockets()

    def run(worker: Worker, listener: socket.socket) -> None:
        own_host = replace(host, worker=worker)
        with closing(SocketKeeper(own_host)) as own_keeper:
            own = Handover(own_keeper, own_kept := own_keeper.take_over())
            if own_kept.listener:
                own_kept.listener.close()  # a copy of the one that came with the fork
            if not worker.is_replacement:
                own.restart = handover.restart
            run_other(WorkerLife(own_host, own, Peers(worker, wait_seconds), listener))

    with other_workers(count, run, close_own) as crew:
        own_host, peers = replace(host, worker=crew.worker), Peers(crew.worker, wait_seconds)
        yield WorkerLife(own_host, handover, peers, crew.listener, crew.supervisor)
