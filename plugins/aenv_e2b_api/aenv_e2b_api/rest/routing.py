"""`@route`, which makes a typed function into a route of the REST API.

The function takes an `ApiCall`, then the path's parameters in order, and optionally `query` and
`body`. Their annotations say how the request is parsed. With the return type and the docstring,
they also make the route's OpenAPI description. A route may be in any module of this package.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from importlib import import_module
from pkgutil import iter_modules
from typing import Any, TypeVar, get_type_hints

from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.receipt import Receipt
from aenv_core.model.sandbox import RequestKey
from aenv_core.model.template import Build
from aenv_e2b_api import rest
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.exchange import Exchange
from aenv_e2b_api.rest.idempotency import Idempotency, KeyedWork, Recall, request_key
from aenv_e2b_api.schema import Message, Query

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]


@dataclass(frozen=True)
class ApiState:
    """What all calls to the REST API share."""

    platform: Platform
    addressing: Addressing
    max_body: int
    image_labels: Iterable[str] = ()
    idempotency: Idempotency = field(default_factory=Idempotency)
    event_streams: Counter[str] = field(default_factory=Counter)
    """How many streams each API key has open."""
    description_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class ApiCall:
    """One request, as a route's function sees it. The function may set `status` and `headers`."""

    def __init__(self, state: ApiState, exchange: Exchange, owner: str, status: int) -> None:
        self.state = state
        self.sandboxes = state.platform.sandboxes
        self.templates = state.platform.templates
        self.history = state.platform.history
        self.recordings = state.platform.recordings
        self.secrets = state.platform.secrets
        self.volumes = state.platform.volumes
        self.keys = state.platform.keys
        self.nodes = state.platform.nodes
        self.exchange = exchange
        self.owner = owner
        self.payload = b""
        self.status = status
        self.headers: list[tuple[bytes, bytes]] = []

    @property
    def domain(self) -> str:
        is_tls = self.exchange.scope["scheme"] == "https"
        return self.state.addressing.domain(self.exchange.host, is_tls=is_tls)

    async def once(self, kind: str, work: KeyedWork[T], recall: Recall[T]) -> T:
        """Run `work` once for each Idempotency-Key. `recall` rebuilds the result for a repeat."""
        if not (header := self.exchange.header(b"idempotency-key")):
            return await work(None)
        key = request_key(kind, header, self.exchange.scope["raw_path"] + self.payload)
        return await self.state.idempotency.once(self.history, self.owner, key, work, recall)

    async def build_once(
        self, kind: str, work: Callable[[RequestKey | None], Awaitable[Build]]
    ) -> Build:
        async def recall(receipt: Receipt) -> Build | None:
            return receipt.build

        return await self.once(kind, work, recall)


@dataclass(frozen=True)
class ApiRoute:
    """A route's function, with what its signature says."""

    method: str
    path: str
    handler: Handler
    statuses: tuple[int, ...]
    """The statuses of success, the usual one first."""
    query: type[Query]
    body: type[Message] | None
    reply: Any
    needs_key: bool

    async def serve(self, call: ApiCall, parameters: Iterable[str]) -> None:
        arguments: dict[str, Message] = {}
        if self.query is not Query:
            arguments["query"] = self.query.read(call.exchange)
        elif call.exchange.scope["query_string"]:
            call.exchange.query()  # refuses every parameter
        if self.body:
            call.payload = await call.exchange.body(call.state.max_body)
            # A PUT replaces what is set, so a forgotten body would open a sandbox's network.
            if not call.payload and self.method == "PUT":
                raise InvalidRequestError("the request has no body: to clear everything, send {}")
            arguments["body"] = self.body.parse(call.payload)
        result = await self.handler(call, *parameters, **arguments)
        if result is None and not call.exchange.started:
            await call.exchange.reply_empty(call.status)
        elif result is not None:
            await call.exchange.reply(call.status, result, call.headers)


def route(line: str, *statuses: int, needs_key: bool = True) -> Callable[[Handler], ApiRoute]:
    """`line` is a method and a path. The status is by default 200, or 204 if there is no reply."""

    def describe(handler: Handler) -> ApiRoute:
        method, path = line.split()
        hints = get_type_hints(handler, include_extras=True)
        query, body = hints.get("query", Query), hints.get("body")
        reply = None if hints["return"] is type(None) else hints["return"]
        usual = statuses or (200 if reply else 204,)
        return ApiRoute(method, path, handler, usual, query, body, reply, needs_key)

    return describe


def all_routes() -> list[ApiRoute]:
    names = [module.name for module in iter_modules(rest.__path__, f"{rest.__name__}.")]
    values = [value for name in names for value in vars(import_module(name)).values()]
    return [value for value in values if isinstance(value, ApiRoute)]
