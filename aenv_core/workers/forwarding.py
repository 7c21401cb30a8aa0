"""Passes an HTTP request to the worker that owns its sandbox, with both bodies streaming.

The worker that has the client's connection is the *edge*. It keeps the request in its ledger, and
replays there what the owner's code says of the reply. So a restart finds the same in the ledger as
if one worker had done it all. `owned_requests` is the owner's side.
"""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from aenv_core.host.bodies import SCOPE_KEY
from aenv_core.interfaces.frontend import PortTarget, SandboxCall
from aenv_core.model.errors import AenvError, PortClosedError, UnavailableError
from aenv_core.peers.calls import Peers
from aenv_core.peers.lines import Line, WorkerLostError
from aenv_core.restarts import tcp
from aenv_core.restarts.calls import current_call
from aenv_core.restarts.handover import UNREAD_SECONDS, Interruption
from aenv_core.workers.cutting import cut_client
from aenv_core.workers.owned_requests import END, FLUSH, FLUSHED, LEFT, MESSAGE
from aenv_core.workers.routing import SandboxRouter

CLIENTS = "a client's request"
"""The name under which each worker offers its whole app."""
_EDGE_ONLY = ("state", SCOPE_KEY)


@dataclass(frozen=True)
class _Tunnel:
    """What the port proxy dials for a WebSocket, in place of another worker's sandbox."""

    peers: Peers
    number: int
    ending: None = None

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        return lambda: None

    async def dial(self, port: int) -> socket.socket:
        return await self.peers.connect_raw(self.number)


class Forwarder:
    def __init__(self, peers: Peers, router: SandboxRouter, *, has_ledger: bool) -> None:
        """Without `has_ledger`, an owner must itself record that its edge was lost."""
        self.peers = peers
        self.router = router
        self.has_ledger = has_ledger
        self.is_stopping = False
        """A client that leaves now counts as cut off, so the owner keeps its output."""

    async def app_elsewhere(self, claim: PortTarget | SandboxCall) -> ASGIApp | None:
        """None if the claimed request is this worker's to serve."""
        try:
            sandbox_id = claim.sandbox_id if isinstance(claim, PortTarget) else await claim.locate()
        except AenvError:
            return None  # any worker can refuse it
        if self.peers.worker.owns(sandbox_id):
            return None

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            try:
                await self.forward(CLIENTS, sandbox_id, scope, receive, send)
            except UnavailableError as error:
                await claim.refuse(error)(scope, receive, send)

        return app

    async def forward(
        self, name: str, sandbox_id: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Have the owner's app of that name serve the request. Raises only before the reply."""
        await _Forwarded(self, sandbox_id, scope, receive, send).run(name)

    def unchecked(self, target: PortTarget | None) -> PortTarget | None:
        """The owner checks a WebSocket's request, and takes out what the sandbox must not see."""
        if not target or self.peers.worker.owns(target.sandbox_id):
            return target

        def refuse(error: AenvError) -> ASGIApp:
            # The owner itself answers for a closed port, so here the owner has been lost.
            return cut if isinstance(error, PortClosedError) else target.refuse(error)

        async def cut(scope: Scope, receive: Receive, send: Send) -> None:
            """With no reply, the connection is closed, as by a restart."""
            await self.router.report({target.sandbox_id: Interruption(lost_a_call=True)})

        return replace(target, refuse=refuse, drop_headers=(), admit=None)

    async def enter(self, enter_own: Callable[[str], Any], sandbox_id: str) -> Any:
        if self.peers.worker.owns(sandbox_id):
            return await enter_own(sandbox_id)
        return _Tunnel(self.peers, self.peers.worker.owner_of(sandbox_id))


class _Forwarded:
    def __init__(
        self, forwarder: Forwarder, sandbox_id: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self._forwarder = forwarder
        self._sandbox_id = sandbox_id
        self._scope = scope
        self._receive = receive
        self._send = send
        self._call = current_call.get()
        self._transport = scope.get("state", {}).get("transport")
        self._is_replying = self._has_sent_body = self._has_left = False
        self._pid = 0
        self._expected: int | None = None
        self._delivered: int | None = None
        """How much of the command's output the client has been given."""

    async def run(self, name: str) -> None:
        forwarder, peers = self._forwarder, self._forwarder.peers
        scope = {key: value for key, value in self._scope.items() if key not in _EDGE_ONLY}
        has_line = False
        try:
            async with peers.line_to(peers.worker.owner_of(self._sandbox_id)) as line:
                has_line = True
                if self._transport and self._transport.is_closing():  # it gave up waiting
                    return forwarder.router.note_lost_call({self._sandbox_id})
                peers.begin(line, name, self._sandbox_id, scope, is_tracked=forwarder.has_ledger)
                passing = asyncio.create_task(self._pass_request(line))
                try:
                    await self._pass_reply(line)
                finally:
                    passing.cancel()
        except WorkerLostError:
            if not self._has_left:
                await self._report_loss()
        except UnavailableError:
            if not has_line:
                forwarder.router.note_lost_call({self._sandbox_id})
            raise
        return None

    async def _pass_request(self, line: Line) -> None:
        with suppress(WorkerLostError):  # the reply may still be there to read
            while (message := await self._receive())["type"] == "http.request":
                self._has_sent_body = not message.get("more_body")
                await line.send(MESSAGE, message)
            self._has_left = True
            if not self._forwarder.is_stopping and not (self._call and self._call.was_cut):
                line.write(LEFT)
            line.close()

    async def _pass_reply(self, line: Line) -> None:
        while True:
            kind, notes, content = await line.read()
            for method, argument in notes:
                self._note(method, argument)
            if kind == FLUSH:
                line.write(FLUSHED, not self._call or await self._call.flush())
            elif kind == END:
                if content and not self._is_replying:
                    raise content
                return
            elif kind == MESSAGE:
                is_body = content["type"] == "http.response.body"
                is_last = is_body and not content.get("more_body")
                line.is_reusable = is_last and self._has_sent_body and not self._has_left
                self._is_replying |= content["type"].startswith("http.")
                await self._send(content)
                if is_last:
                    return
                if is_body and self._expected is not None:
                    self._delivered, self._expected = self._expected, None

    def _note(self, method: str, argument: Any) -> None:
        if method == "follow_command":
            self._pid = argument
        elif method == "expect_piece":
            self._expected = argument
        if self._call:
            getattr(self._call, method)(argument)

    async def _report_loss(self) -> None:
        """The client hears of it only once the replacement is there to be asked for the rest."""
        cut = Interruption(lost_a_call=not self._pid or self._delivered is None)
        if self._pid and self._delivered is not None:
            cut.commands[self._pid] = self._delivered
        await self._forwarder.router.report({self._sandbox_id: cut})
        if not self._is_replying:
            await cut_client()
            return
        # E2B's SDK takes a reset for a cut stream. A reset drops what is unsent.
        if self._transport and (not self._call or await self._call.flush()):
            connection = self._transport.get_extra_info("socket")
            with suppress(OSError, TimeoutError):
                async with asyncio.timeout(UNREAD_SECONDS):
                    await tcp.until_sent(connection)
                tcp.end_by_reset(connection)
