"""Pause and resume, and aenv's own routes: rollback, and waiting for a tier."""

import asyncio
from typing import ClassVar

from pydantic import Field, StrictBool

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import ConflictError, SandboxPausedError, UnsupportedError
from aenv_core.model.sandbox import Tier
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.exchange import Exchange, StatusError
from aenv_e2b_api.rest import views
from aenv_e2b_api.schema import Message, NoOps, Seconds

_AGENT_SECONDS = 5


class Pausing(Message):
    memory: StrictBool = True
    require_healthy_guest: StrictBool = False


class Connection(Message):
    timeout: Seconds = 300
    memory: StrictBool = True

    unsupported: ClassVar[NoOps] = {"cpuCount": [], "memoryMB": []}


class Resumption(Connection):
    timeout: Seconds = 15
    auto_pause: StrictBool | None = None


class Rollback(Message):
    snapshot: str = Field(alias="snapshotID", min_length=1)


class Wait(Message):
    tier: Tier


class PauseRoutes:
    def __init__(self, sandboxes: Sandboxes, addressing: Addressing, max_body: int) -> None:
        self._sandboxes = sandboxes
        self._domain = addressing.domain
        self._max_body = max_body

    async def pause(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        body = Pausing.parse(await exchange.body(self._max_body))
        if body.require_healthy_guest:
            await self._require_answer(owner, sandbox_id)
        if not await self._sandboxes.pause(owner, sandbox_id, memory=body.memory):
            raise ConflictError(f"sandbox {sandbox_id} is already paused")
        await exchange.reply_empty()

    async def _require_answer(self, owner: str, sandbox_id: str) -> None:
        await self._sandboxes.get(owner, sandbox_id)  # `enter` does not check the owner
        try:
            async with asyncio.timeout(_AGENT_SECONDS):
                sandbox = await self._sandboxes.enter(sandbox_id, wake=False)
                await sandbox.processes.running()
        except SandboxPausedError:
            pass
        except TimeoutError:
            message = f"the agent of sandbox {sandbox_id} does not answer, so it was not paused"
            raise StatusError(503, message) from None

    async def connect(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        body = Connection.parse(await exchange.body(self._max_body))
        await self._resume(exchange, owner, sandbox_id, body)

    async def resume(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        body = Resumption.parse(await exchange.body(self._max_body))
        sandbox = await self._sandboxes.get(owner, sandbox_id)
        if not sandbox.pause:
            raise ConflictError(f"sandbox {sandbox_id} is already running")
        if body.auto_pause not in (None, sandbox.lifecycle.on_timeout != "kill"):
            raise UnsupportedError("changing 'autoPause' after create is not supported")
        await self._resume(exchange, owner, sandbox_id, body)

    async def _resume(
        self, exchange: Exchange, owner: str, sandbox_id: str, body: Connection
    ) -> None:
        sandbox, was_paused = await self._sandboxes.resume(
            owner, sandbox_id, body.timeout, memory=body.memory
        )
        view = views.connection(sandbox, self._domain(exchange.host))
        await exchange.reply(201 if was_paused else 200, view)

    async def rollback(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        body = Rollback.parse(await exchange.body(self._max_body))
        sandbox = await self._sandboxes.rollback(owner, sandbox_id, body.snapshot)
        await exchange.reply(200, views.detail(sandbox, self._domain(exchange.host)))

    async def wait(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        body = Wait.parse(await exchange.body(self._max_body))
        sandbox = await self._sandboxes.wait_for_tier(owner, sandbox_id, body.tier)
        await exchange.reply(200, views.detail(sandbox, self._domain(exchange.host)))
