"""Create, connect, info, timeout and kill."""

from contextlib import suppress
from typing import Annotated, ClassVar

from pydantic import Field, StrictBool

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import SandboxNotFoundError
from aenv_core.model.sandbox import Egress, Sandbox, SandboxRequest
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.exchange import ClientGoneError, Exchange
from aenv_e2b_api.rest import views
from aenv_e2b_api.rest.idempotency import KeyedCreates
from aenv_e2b_api.schema import Count, Message, NoOps

DEFAULT_TIMEOUT = 300

Seconds = Annotated[float, Field(strict=True, ge=0, lt=2**31)]


class Network(Message):
    unsupported: ClassVar[NoOps] = {
        "allowOut": [[]],
        "denyOut": [[]],
        "rules": [{}],
        "dnsServers": [[]],
        "egressProxy": [],
        "allowPublicTraffic": [True],
        "exposeLocalhostPorts": [True],
        "maskRequestHost": [""],
        "httpsPorts": [[]],
    }


class NewSandbox(Message):
    template: str = Field(alias="templateID", min_length=1)
    timeout: Seconds | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[str, str] = Field(default_factory=dict)
    allow_internet_access: StrictBool = True
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")
    network: Network | None = None
    secure: StrictBool = True
    """Either way the reply has a token, and the SDK then sends it."""

    unsupported: ClassVar[NoOps] = {
        "autoPause": [False],
        "autoPauseMemory": [True],
        "autoResume": [{}, {"enabled": False}],
        "pausedRetentionSeconds": [],
        "mcp": [{}],
        "iam": [{}, {"tokens": {}}],
        "volumeMounts": [[]],
    }


class Connection(Message):
    timeout: Seconds = DEFAULT_TIMEOUT

    unsupported: ClassVar[NoOps] = {"memory": [True], "cpuCount": [], "memoryMB": []}


class NewTimeout(Message):
    timeout: Seconds


class SandboxRoutes:
    def __init__(self, sandboxes: Sandboxes, addressing: Addressing, max_body: int) -> None:
        self._sandboxes = sandboxes
        self._keyed = KeyedCreates(sandboxes)
        self._addressing = addressing
        self._max_body = max_body

    async def create(
        self, exchange: Exchange, owner: str, default_timeout: float = DEFAULT_TIMEOUT
    ) -> None:
        body = NewSandbox.parse(await exchange.body(self._max_body))
        request = SandboxRequest(
            template=body.template,
            timeout_seconds=default_timeout if body.timeout is None else body.timeout,
            labels=body.metadata,
            env=body.env_vars,
            egress=Egress(internet=body.allow_internet_access),
            cpus=body.cpu_count,
            memory_mb=body.memory_mb,
        )
        if key := exchange.header(b"idempotency-key"):
            sandbox = await self._keyed.create(owner, key, request)
        else:
            sandbox = await self._create_unless_abandoned(exchange, owner, request)
        await exchange.reply(201, views.connection(sandbox, self._domain(exchange)))

    async def _create_unless_abandoned(
        self, exchange: Exchange, owner: str, request: SandboxRequest
    ) -> Sandbox:
        async with exchange.while_connected():
            sandbox = await self._sandboxes.create(owner, request)
        if exchange.client_left:
            # Nobody will learn its id, so it would hold its place until it expires.
            with suppress(SandboxNotFoundError):
                await self._sandboxes.kill(owner, sandbox.id)
            raise ClientGoneError
        return sandbox

    async def connect(self, exchange: Exchange, owner: str, sandbox_id: str) -> None:
        timeout = Connection.parse(await exchange.body(self._max_body)).timeout
        sandbox, _ = await self._sandboxes.resume(owner, sandbox_id, timeout)
        await exchange.reply(200, views.connection(sandbox, self._domain(exchange)))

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
