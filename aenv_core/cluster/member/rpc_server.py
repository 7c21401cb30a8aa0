"""Answers gateways' calls, and serves the requests for sandboxes that gateways forward."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import closing
from typing import cast

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from aenv_core.cluster.calls import CALLS, Method, NodeControl
from aenv_core.cluster.codec import decode, encode
from aenv_core.cluster.member.control import RoutedControl
from aenv_core.cluster.member.request import GatewayRequest
from aenv_core.cluster.reports import PULSE, Pulse
from aenv_core.cluster.scopes import unpack_scope
from aenv_core.cluster.wire import Head, Wire, WireError
from aenv_core.host.bodies import Body, Budget
from aenv_core.host.tasks import Tasks
from aenv_core.interfaces.packages import Recordings
from aenv_core.interfaces.platform import Sandboxes, Templates
from aenv_core.interfaces.volumes import Volumes
from aenv_core.model.errors import AenvError, CapacityError, UnavailableError, UnsupportedError
from aenv_core.node import Node
from aenv_core.restarts.calls import current_call
from aenv_core.sandboxes.states import Saved, Stored
from aenv_core.workers.cutting import how_to_cut
from aenv_core.workers.forwarding import Forwarder

GATEWAYS = "a gateway's request"
"""The name under which each worker offers `RpcServer.serve_owned`."""
_ASKS_FIRST, _INTERIM = "aenv.asks_first", "aenv.interim"
_CLOSING_SECONDS = 1

logger = logging.getLogger(__name__)


class RpcServer:
    """Serves the connections on which a gateway has proved that it has the cluster's secret."""

    def __init__(
        self,
        name: str,
        node: Node,
        forwarder: Forwarder,
        pulse: Callable[[], Pulse | None],
        app: ASGIApp,
        budget: Budget,
    ) -> None:
        self._budget = budget
        self._name = name
        self._node = node
        self._forwarder = forwarder
        self._pulse = pulse
        self._app = app
        servers = {
            NodeControl: RoutedControl(node, forwarder),
            Sandboxes: forwarder.router.sandboxes,
            Templates: node.templates,
            Recordings: node.recordings,
            Volumes: node.volumes,
        }
        self._methods: dict[str, Method] = {
            wire_name: getattr(server, method.__name__)
            for interface, server in servers.items()
            for wire_name, method in CALLS[interface].items()
        }
        self._answers = Tasks()

    async def aclose(self) -> None:
        await self._answers.aclose(_CLOSING_SECONDS)

    async def redeem(self, ticket: bytes) -> bytes | None:
        """The node's answer to a ticket for a tunnel, once."""
        return cast(bytes | None, await self._forwarder.peers.on_main("tickets.redeem", ticket))

    async def serve(self, wire: Wire) -> None:
        request = answering = None
        try:
            while True:
                frame = await wire.read()
                if isinstance(frame, dict) and "has_left" in frame:
                    return
                if isinstance(frame, dict):
                    request = GatewayRequest(wire, frame)
                    answering = self._answers.spawn(self._answer(wire, request))
                elif request:
                    await request.feed(frame, more=wire.is_receiving)
        except WireError:
            if request and request.pid and not request.is_over:
                request.was_cut = True
                # Output that was inside the gateway may never have reached the client.
                self._forwarder.router.note_lost_call({request.head["sandbox"]})
        finally:
            wire.abort()
            if request and answering and not request.is_over:
                request.end()
                if "call" in request.head:  # a forwarded request gets ASGI's disconnect instead
                    answering.cancel()

    async def _answer(self, wire: Wire, request: GatewayRequest) -> None:
        how_to_cut.set(wire.abort)
        try:
            if (meant := request.head["to"]) != self._name:
                refusal = UnavailableError(f"node {self._name} has the address of node {meant}")
                return request.reply({"error": encode(refusal)})
            serve = self._call_within_budget if "call" in request.head else self._serve_forwarded
            await serve(request)
        except Exception as error:
            if not isinstance(error, AenvError):
                logger.exception("A gateway's request failed unexpectedly")
                error = AenvError(f"internal error: the log of node {self._name} has the details")
            if not wire.is_sending:
                request.reply(self._with_pulse(error=encode(error)))
        finally:
            if not request.is_over:  # so that nobody takes half a reply for the whole
                request.end()
                wire.close()

    def _with_pulse(self, **reply: object) -> Head:
        if pulse := self._pulse():
            reply["pulse"] = PULSE.dump_json(pulse).decode()
        return reply

    async def _call_within_budget(self, request: GatewayRequest) -> None:
        """A call's arguments come from a client's body, and many gateways can call one node."""
        body = Body(self._budget, lambda: None)
        body.is_whole = True
        body.resize(request.head_bytes, request.head_bytes)
        if body.refusal:
            raise CapacityError(f"on node {self._name}, {body.refusal[1]}")
        with closing(body):
            await self._call(request)

    async def _call(self, request: GatewayRequest) -> None:
        head = request.head
        if not (method := self._methods.get(head["call"])):
            raise UnsupportedError(f"node {self._name} lacks {head['call']}: upgrade it")
        arguments = [*decode(head["arguments"]), *([request.body()] if head["has_body"] else [])]
        if head["call"] == "Templates.start_build":
            self._node.sandboxes.require_uncordoned()
        result = await method(*arguments, **decode(head["options"]))
        if not isinstance(result, AsyncIterator):
            return request.reply(self._with_pulse(result=encode(result)))
        request.reply({}, has_body=True)
        async for piece in result:
            await request.send_piece(piece, more=True)
        return await request.send_piece(b"", more=False)

    async def _serve_forwarded(self, request: GatewayRequest) -> None:
        head = request.head
        scope = {**unpack_scope(head["scope"]), _ASKS_FIRST: head["asks_first"]}

        async def send(message: Message) -> None:
            if message["type"] == _INTERIM:
                return request.reply({"is_interim": True})
            return await request.send(message)

        if head.get("follows_commands"):
            current_call.set(request)
        if self._forwarder.peers.worker.owns(head["sandbox"]):
            await self.serve_owned(head["sandbox"], scope, request.receive, send)
        else:
            await self._forwarder.forward(GATEWAYS, head["sandbox"], scope, request.receive, send)

    async def serve_owned(
        self, sandbox_id: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Serve a gateway's request for one of this worker's sandboxes."""
        sandboxes, has_more = self._node.sandboxes, scope[_ASKS_FIRST]
        sandbox, _ = await sandboxes.ownership.find_member(sandbox_id)

        async def check_and_send(message: Message) -> None:
            # If the sandbox has no room to wake, the gateway moves it and repeats a short request.
            failure = sandbox.state.failure if isinstance(sandbox.state, Saved | Stored) else None
            if message.get("status") == 429 and not has_more and type(failure) is CapacityError:
                raise CapacityError(str(failure))
            await send(message)

        with sandboxes.moves.serving(sandbox):
            if has_more:
                await send({"type": _INTERIM})
            await self._app(scope, receive, check_and_send)
