"""A node's answers to the calls of `NodeControl`."""

import asyncio
import secrets
from collections.abc import AsyncIterator

from aenv_core.cluster.calls import NodeControl
from aenv_core.cluster.wire import TICKET_BYTES
from aenv_core.node import Node
from aenv_core.workers.forwarding import Forwarder

_TICKET_SECONDS = 60


class RoutedControl(NodeControl):
    """Takes each call to the worker that has its sandbox. The main worker has the tickets."""

    def __init__(self, node: Node, forwarder: Forwarder) -> None:
        self._node = node
        self._peers, self._router = forwarder.peers, forwarder.router
        self._tickets: dict[bytes, bytes] = {}
        """The unused tickets for tunnels, with the node's answer to each."""
        self._peers.offer("moves.take_in", node.sandboxes.moves.take_in)
        self._peers.offer("moves.let_go", node.sandboxes.moves.let_go)
        self._peers.offer("node.note_cut_stream", self._note_cut_stream)
        self._peers.offer("tickets.issue", self._issue_ticket)
        self._peers.offer("tickets.redeem", self._redeem_ticket)

    async def ping(self) -> None:
        pass

    async def reload_mode(self) -> None:
        await self._peers.on_main("node.beat")

    async def adopt(self, sandbox_id: str) -> None:
        self._node.sandboxes.require_uncordoned()
        await self._router.call("moves.take_in", sandbox_id, sandbox_id)

    async def release(self, sandbox_id: str) -> None:
        await self._router.call("moves.let_go", sandbox_id, sandbox_id)

    async def store_snapshot(self, snapshot_id: str) -> None:
        await self._node.publisher.store(snapshot_id)

    async def note_cut_stream(self, sandbox_id: str, pid: int, position: int) -> None:
        await self._router.call("node.note_cut_stream", sandbox_id, sandbox_id, pid, position)

    async def _note_cut_stream(self, sandbox_id: str, pid: int, position: int) -> None:
        running = await self._node.sandboxes.enter(sandbox_id, wake=False)
        running.processes.keep_for_readers({pid: position})

    async def ensure_base(self, owner: str) -> None:
        await self._node.templates.ensure_base(owner)

    async def read_upload(self, owner: str, upload: str) -> AsyncIterator[bytes]:
        return self._node.templates.read_upload(owner, upload)

    async def admit_plain_tunnel(self, sandbox_id: str) -> tuple[str, str]:
        return await self.admit_tunnel(sandbox_id)

    async def admit_tunnel(self, sandbox_id: str) -> tuple[str, str]:
        await self._router.sandboxes.find(sandbox_id)
        ticket, answer = await self._peers.on_main("tickets.issue")
        return ticket.hex(), answer.hex()

    async def _issue_ticket(self) -> tuple[bytes, bytes]:
        ticket, answer = secrets.token_bytes(TICKET_BYTES), secrets.token_bytes(TICKET_BYTES)
        self._tickets[ticket] = answer
        asyncio.get_running_loop().call_later(_TICKET_SECONDS, self._tickets.pop, ticket, None)
        return ticket, answer

    async def _redeem_ticket(self, ticket: bytes) -> bytes | None:
        return self._tickets.pop(ticket, None)
