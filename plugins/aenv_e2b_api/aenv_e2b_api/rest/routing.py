"""A route is a typed function. Its signature says what it takes and gives, also to OpenAPI.

Its parameters are a `Call`, the path's parameters, and optionally `query` and `body`.
"""

import re
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, get_type_hints

from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.receipt import Receipt
from aenv_core.model.sandbox import RequestKey
from aenv_core.model.template import Build
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.exchange import Exchange
from aenv_e2b_api.rest.idempotency import Repeats, request_key
from aenv_e2b_api.schema import Message, Query

T = TypeVar("T")
Handler = Callable[..., Awaitable[Any]]

PARAMETER = re.compile(r"\{(\w+)\}")


@dataclass(frozen=True)
class Service:
    """What all calls share."""

    platform: Platform
    addressing: Addressing
    max_body: int
    repeats: Repeats = field(default_factory=Repeats)
    event_streams: Counter[str] = field(default_factory=Counter)


class Call:
    def __init__(self, service: Service, exchange: Exchange, owner: str, status: int) -> None:
        self.service = service
        self.sandboxes = service.platform.sandboxes
        self.templates = service.platform.templates
        self.history = service.platform.history
        self.keys = service.platform.keys
        self.nodes = service.platform.nodes
        self.exchange = exchange
        self.owner = owner
        self.payload = b""
        self.status = status
        self.headers: list[tuple[bytes, bytes]] = []

    @property
    def domain(self) -> str:
        return self.service.addressing.domain(self.exchange.host)

    async def once(
        self,
        kind: str,
        work: Callable[[RequestKey | None], Awaitable[T]],
        recall: Callable[[Receipt], Awaitable[T | None]],
    ) -> T:
        """A repeat with the same Idempotency-Key gets what `recall` makes of the first's result."""
        if not (header := self.exchange.header(b"idempotency-key")):
            return await work(None)
        key = request_key(kind, header, self.exchange.scope["raw_path"] + self.payload)
        return await self.service.repeats.once(self.history, self.owner, key, work, recall)

    async def build_once(
        self, kind: str, work: Callable[[RequestKey | None], Awaitable[Build]]
    ) -> Build:
        async def recall(receipt: Receipt) -> Build | None:
            return receipt.build

        return await self.once(kind, work, recall)


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    statuses: tuple[int, ...]
    """Of success, the usual one first."""
    query: type[Query]
    body: type[Message] | None
    reply: Any
    takes: frozenset[str]
    needs_key: bool

    async def serve(self, call: Call, parameters: list[str]) -> None:
        arguments: dict[str, Message] = {}
        if "query" in self.takes or call.exchange.scope["query_string"]:
            query = self.query.read(call.exchange)
            if "query" in self.takes:
                arguments["query"] = query
        if self.body:
            call.payload = await call.exchange.body(call.service.max_body)
            # A PUT replaces what is set, so a forgotten body would open a sandbox's network.
            if not call.payload and self.method == "PUT":
                raise InvalidRequestError("the request has no body: to clear everything, send {}")
            if "body" in self.takes:
                arguments["body"] = self.body.parse(call.payload)
        result = await self.handler(call, *parameters, **arguments)
        if result is None:
            await call.exchange.reply_empty(call.status)
        else:
            await call.exchange.reply(call.status, result, call.headers)


def route(
    line: str, *statuses: int, payload: type[Message] | None = None, needs_key: bool = True
) -> Callable[[Handler], Route]:
    """`payload` describes a body that the handler parses itself, from `Call.payload`."""

    def describe(handler: Handler) -> Route:
        method, path = line.split()
        hints = get_type_hints(handler, include_extras=True)
        query, body = hints.get("query", Query), hints.get("body", payload)
        reply = None if hints["return"] is type(None) else hints["return"]
        usual = statuses or (200 if reply else 204,)
        return Route(method, path, handler, usual, query, body, reply, frozenset(hints), needs_key)

    return describe
