"""Create, fork, info, timeout and kill."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import ClassVar

from pydantic import Field, StrictBool

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import AenvError, InvalidRequestError, SandboxNotFoundError
from aenv_core.model.sandbox import Lifecycle, Sandbox, SandboxRequest
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.errors import api_failure
from aenv_e2b_api.exchange import ClientGoneError, Exchange
from aenv_e2b_api.rest import views
from aenv_e2b_api.rest.idempotency import Replies
from aenv_e2b_api.rest.network import Network
from aenv_e2b_api.schema import Count, Message, NoOps, Seconds

Results = Sequence[Sandbox | AenvError]


class AutoResume(Message):
    enabled: StrictBool = False


class NewSandbox(Message):
    template: str = Field(alias="templateID", min_length=1)
    timeout: Seconds | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[str, str] = Field(default_factory=dict)
    allow_internet_access: StrictBool = True
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")
    network: Network = Network()
    auto_pause: StrictBool = False
    auto_pause_memory: StrictBool = True
    auto_resume: AutoResume = AutoResume()
    secure: StrictBool = True
    """Either way the reply has a token, and the SDK then sends it."""

    unsupported: ClassVar[NoOps] = {
        "pausedRetentionSeconds": [],
        "mcp": [{}],
        "iam": [{}, {"tokens": {}}],
        "volumeMounts": [[]],
    }

    def lifecycle(self) -> Lifecycle:
        wakes = self.auto_resume.enabled
        if self.auto_pause_memory:
            return Lifecycle("pause" if self.auto_pause else "kill", wakes)
        if wakes or not self.auto_pause:
            raise InvalidRequestError("autoPauseMemory: false needs autoPause, and no autoResume")
        return Lifecycle("pause without memory")


class Fork(Message):
    count: Count = 1
    timeout: Seconds = 15


class NewTimeout(Message):
    timeout: Seconds


class SandboxRoutes:
    def __init__(self, sandboxes: Sandboxes, addressing: Addressing, max_body: int) -> None:
        self._sandboxes = sandboxes
        self._creates = Replies[Results](self._lives)
        self._forks = Replies[Results]()
        self._addressing = addressing
        self._max_body = max_body

    async def create(self, exchange: Exchange, owner: str, default_timeout: float = 300) -> None:
        payload = await exchange.body(self._max_body)
        body = NewSandbox.parse(payload)
        request = SandboxRequest(
            template=body.template,
            timeout_seconds=default_timeout if body.timeout is None else body.timeout,
            labels=body.metadata,
            env=body.env_vars,
            egress=body.network.egress(internet=body.allow_internet_access),
            ingress=body.network.ingress(),
            cpus=body.cpu_count,
            memory_mb=body.memory_mb,
            lifecycle=body.lifecycle(),
        )

        async def create() -> Results:
            return [await self._sandboxes.create(owner, request)]

        (sandbox,) = await self._start(exchange, owner, self._creates, payload, create)
        assert isinstance(sandbox, Sandbox)
        await exchange.reply(201, views.connection(sandbox, self._domain(exchange)))

    async def fork(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        payload = await exchange.body(self._max_body)
        body = Fork.parse(payload)
        fork = partial(self._sandboxes.fork, owner, sandbox_id, body.count, body.timeout)
        children = await self._start(exchange, owner, self._forks, payload, fork)
        domain = self._domain(exchange)
        # 201 even if every child failed: the SDK would repeat the whole fork after a 429.
        results = [
            {"sandbox": views.connection(child, domain)}
            if isinstance(child, Sandbox)
            else {"error": api_failure(child).body}
            for child in children
        ]
        await exchange.reply(201, results)

    async def _start(
        self,
        exchange: Exchange,
        owner: str,
        replies: Replies[Results],
        payload: bytes,
        start: Callable[[], Awaitable[Results]],
    ) -> Results:
        if key := exchange.header(b"idempotency-key"):
            return await replies.once(owner, key, exchange.scope["raw_path"] + payload, start)
        async with exchange.while_connected():
            results = await start()
        if exchange.client_left:
            # Nobody will learn their ids, so they would hold their places until they expire.
            for result in results:
                if isinstance(result, Sandbox):
                    with suppress(SandboxNotFoundError):
                        await self._sandboxes.kill(owner, result.id)
            raise ClientGoneError
        return results

    async def _lives(self, owner: str, results: Results) -> bool:
        try:
            for result in results:
                if isinstance(result, Sandbox):
                    await self._sandboxes.get(owner, result.id)
        except SandboxNotFoundError:
            return False
        return True

    async def info(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        sandbox = await self._sandboxes.get(owner, sandbox_id)
        await exchange.reply(200, views.detail(sandbox, self._domain(exchange)))

    async def set_timeout(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        timeout = NewTimeout.parse(await exchange.body(self._max_body)).timeout
        await self._sandboxes.set_timeout(owner, sandbox_id, timeout)
        await exchange.reply_empty()

    async def kill(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        await self._sandboxes.kill(owner, sandbox_id)
        await exchange.reply_empty()

    def _domain(self, exchange: Exchange) -> str:
        return self._addressing.domain(exchange.host)
