"""A node's HTTP server, which takes over the last server's connections."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, cast

from starlette.types import ASGIApp

from aenv_core.host.tasks import Tasks, poll_until
from aenv_core.peers.stages import Stage
from aenv_core.restarts import tcp
from aenv_core.restarts.handover import Handover, ids_in
from aenv_core.restarts.ledger import MAX_HEAD_BYTES
from aenv_core.sandboxes.service import SandboxService
from aenv_core.server.http import HttpServer
from aenv_core.server.kept_connections import KeptProtocol
from aenv_core.workers.forwarding import Forwarder

# At a stop, the time for a call that changes something and cannot be resumed, such as a snapshot.
_FINISH_SECONDS = 10
_CATCH_UP_SECONDS = 5
# For the calls that have waited in other workers while this one was missing.
_OTHERS_CALLS_SECONDS = 1


class NodeServer(HttpServer):
    """An `HttpServer` whose listener and idle connections pass to the next server at a stop."""

    def __init__(
        self,
        app: ASGIApp,
        ws: Callable[..., asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handover: Handover,
        sandboxes: SandboxService,
        wait_seconds: float,
        forwarder: Forwarder,
    ) -> None:
        def prepare_to_stop() -> None:
            forwarder.is_stopping = True
            sandboxes.prepare_to_stop()

        super().__init__(app, ws, tls, before_cutting=prepare_to_stop)
        self._handover = handover
        self._note_lost_call = forwarder.router.note_lost_call
        self._worker, self._stages = forwarder.peers.worker, forwarder.peers.stages
        self._wait_seconds = wait_seconds
        self._sees_all_calls = forwarder.has_ledger
        self._new_protocol = partial(KeptProtocol, handover, self._note_lost_call)
        self._tasks = Tasks()
        if not tls:  # a TLS session's state cannot pass to another process
            self.config.http_protocol_class = cast(Any, self._new_protocol)

    async def serve_until(self, listener: socket.socket, stop: asyncio.Event) -> None:
        keeper, ledger = self._handover.keeper, self._handover.ledger
        await poll_until(lambda: self._worker.is_main or self._stages.of(0) >= Stage.SERVING)
        self._stages.reach(Stage.SERVING)
        # The keeper gets a copy of the listener, since uvicorn closes the original at a stop.
        with listener.dup() as kept:
            held = ledger.descriptor, kept.fileno(), self._wait_seconds
            idle = self._handover.finish()
            ledger.is_complete = self._sees_all_calls
            await keeper.give(*held)
            async with aclosing(self._tasks):
                self._tasks.spawn(keeper.keep_running(*held))
                self._tasks.spawn(self._handover.reset_cut_connections())
                self._tasks.spawn(self._catch_up([*idle, *self._backlog(listener)]))
                await super().serve_until(listener, stop)

    async def on_tick(self, counter: int) -> bool:
        if self._stages.of(0) >= Stage.STOPPING:
            self._stop.set()
        if should_stop := await super().on_tick(counter):
            self._stages.reach(Stage.STOPPING)
        return should_stop

    async def serve_passed(self, connection: socket.socket) -> None:
        """Serve a WebSocket that another worker passes on."""
        own = socket.socket(fileno=connection.detach())
        await asyncio.get_running_loop().connect_accepted_socket(self.websocket, own)

    def _backlog(self, listener: socket.socket) -> Iterator[socket.socket]:
        assert not listener.getblocking()
        with suppress(OSError):
            while not self.config.ssl:
                yield listener.accept()[0]

    async def _catch_up(self, connections: list[socket.socket]) -> None:
        adopted = await asyncio.gather(*map(self._adopt, connections))
        await poll_until(
            lambda: not any(each and each.has_waited for each in adopted), _CATCH_UP_SECONDS
        )
        self._stages.reach(Stage.CAUGHT_UP)
        if self._worker.is_replacement:
            await asyncio.sleep(_OTHERS_CALLS_SECONDS)
        await poll_until(
            partial(self._stages.have_present_reached, Stage.CAUGHT_UP), _CATCH_UP_SECONDS
        )
        if caught_up := self._handover.restart.caught_up:
            caught_up.set()

    async def _adopt(self, connection: socket.socket) -> KeptProtocol | None:
        request = tcp.peek(connection, MAX_HEAD_BYTES)
        if self.config.ssl or not tcp.is_open(connection):
            # The client has given up and may have repeated the call, so the call must not run now.
            self._note_lost_call(ids_in(request))
            self._handover.end(connection)
            return None
        protocol = self._new_protocol(
            config=self.config, server_state=self.server_state, app_state={}
        )
        protocol.has_waited = bool(request)
        protocol.read_before = tcp.bytes_read(connection)
        protocol.written = tcp.bytes_written(connection)
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, connection)
        return protocol

    async def let_calls_finish(self) -> None:
        def is_changing(connection: Any) -> bool:
            cycle = getattr(connection, "cycle", None)
            return bool(cycle and cycle.scope["method"] != "GET" and not cycle.response_started)

        def is_sending(connection: Any) -> bool:
            return bool(connection.transport.get_write_buffer_size())

        connections = self.server_state.connections
        await super().let_calls_finish()
        await poll_until(lambda: not any(map(is_changing, connections)), _FINISH_SECONDS)
        await poll_until(lambda: not any(map(is_sending, connections)), self._grace_seconds)
        self._handover.ledger.is_sealed = True
