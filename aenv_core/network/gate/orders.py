"""What the server tells the gate: one JSON message on each connection, and one in reply."""

from ipaddress import IPv4Address

from pydantic import BaseModel

from aenv_core.model.network import Egress

VERSION = 2
"""A server replaces a gate of any other, so raise it with each change to the gate."""

WEB_PORT = 80
DNS_PORT = 53
"""Where a post listens in its slot."""


class PostRules(BaseModel):
    index: int
    egress: Egress
    resolvers: list[IPv4Address]


class Order(BaseModel):
    """With none of its options, it only asks whether the gate is well."""

    enforce: PostRules | None = None
    """Comes with a descriptor of the slot's namespace."""
    close: list[int] = []
    report: int | None = None
    """The post whose refusals are wanted."""


class Reply(BaseModel):
    version: int = VERSION
    posts: list[int] = []
    refused: list[str] = []
    error: str | None = None
