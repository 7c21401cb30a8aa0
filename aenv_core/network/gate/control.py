"""Carries out the server's requests, which open, change and close the slots' proxies."""

import socket
from contextlib import suppress

from aenv_core.network.gate import calls
from aenv_core.network.gate.messages import GateReply, GateRequest, SlotRules
from aenv_core.network.gate.proxy import SlotProxy
from aenv_core.network.gate.shared import Shared
from aenv_core.network.gate.streams import send


class Gate:
    def __init__(self) -> None:
        self._proxies: dict[int, SlotProxy] = {}
        self._shared: Shared | None = None

    async def serve(self, listener: socket.socket) -> None:
        """One request at a time, so that they apply in the order sent."""
        listener.setblocking(False)
        while True:
            with await calls.accept(listener) as server, suppress(OSError, ValueError):
                async with calls.received(server) as (message, namespaces):
                    try:
                        reply = await self._apply(
                            GateRequest.model_validate_json(message), namespaces
                        )
                    except OSError as failure:
                        reply = GateReply(error=str(failure))
                await send(server, reply.model_dump_json().encode())

    async def _apply(self, request: GateRequest, namespaces: list[int]) -> GateReply:
        if request.settings and self._shared:
            self._shared.configure(request.settings)
        elif request.settings:
            self._shared = Shared(request.settings)
        for index in request.close:
            if proxy := self._proxies.pop(index, None):
                await proxy.aclose()
        if request.enforce:
            await self._enforce(request.enforce, namespaces)
        if request.report is not None:
            return self._report(request.report, request.since)
        return GateReply(posts=[] if request.enforce or request.close else list(self._proxies))

    async def _enforce(self, rules: SlotRules, namespaces: list[int]) -> None:
        if rules.index not in self._proxies:
            if not namespaces or not self._shared:
                raise OSError(
                    "it has too many open files" if self._shared else "it has no settings"
                )
            self._proxies[rules.index] = SlotProxy(namespaces[0], self._shared)
        await self._proxies[rules.index].enforce(rules.egress)

    def _report(self, index: int, since: int | None) -> GateReply:
        if index not in self._proxies:
            raise OSError("it has just been restarted")
        slot = self._proxies[index].slot
        if since is None:
            return GateReply(refused=slot.log.refused)
        traffic, cursor = slot.log.report(since)
        return GateReply(traffic=traffic, cursor=cursor, unsaved=len(slot.unsaved))
