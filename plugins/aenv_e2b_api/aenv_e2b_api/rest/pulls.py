"""Pulls images, and fetches a batch of images or templates ahead of its sandboxes."""

import asyncio
import time
from typing import Annotated, Literal

from pydantic import Field
from typing_extensions import TypedDict

from aenv_core.model.errors import RegistryUnavailableError
from aenv_core.model.template import PullRequest
from aenv_e2b_api.exchange import StatusError
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.schema import Count, Message, Seconds

_MAX_NAMES = 1000
_POLL_SECONDS = 0.25
_Name = Annotated[str, Field(min_length=1, max_length=600)]


class NewPull(Message):
    image: _Name
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")
    wait_seconds: Seconds | None = None
    """After this the reply says `pending`, and the pull goes on. By default the reply waits."""


class PullStatus(TypedDict):
    template: str
    status: Literal["pending", "pulled", "reused"]
    problem: str | None


class Batch(Message):
    names: list[_Name] = Field(max_length=_MAX_NAMES)
    """Templates or images, as the label `aenv.image` names them."""
    copies: Count = 1
    """In a cluster, how many nodes fetch each."""
    wait_seconds: Seconds = 0
    """How long the reply waits for the names that are pending."""


class PrefetchStatus(TypedDict):
    name: str
    status: Literal["pending", "ready", "failed"]
    nodes: list[str]
    problem: str | None


@route("POST /aenv/v1/templates/pull")
async def pull_image(call: ApiCall, body: NewPull) -> PullStatus:
    """Make the template that the label `aenv.image` uses for this image, unless that exists."""
    request = PullRequest(body.image, body.cpu_count, body.memory_mb)
    async with call.exchange.while_connected():
        try:
            pull = await call.templates.pull(call.owner, request, body.wait_seconds)
        except RegistryUnavailableError as error:
            # Not 502 to 504, which tell a list's client that the server is away for every image.
            raise StatusError(424, str(error)) from error
    return {"template": pull.template, "status": pull.state, "problem": pull.problem}


@route("POST /aenv/v1/templates/prefetch")
async def prefetch(call: ApiCall, body: Batch) -> list[PrefetchStatus]:
    """Begin to fetch a batch to the nodes that will run it. A repeat tells how far that is."""
    deadline, found, pending = time.monotonic() + body.wait_seconds, {}, body.names
    async with call.exchange.while_connected():
        while pending:
            results = await call.templates.prefetch(call.owner, pending, body.copies)
            found.update({each.name: each for each in results})
            pending = [each.name for each in results if each.state == "pending"]
            if not pending or time.monotonic() >= deadline:
                break
            await asyncio.sleep(_POLL_SECONDS)
    return [
        {"name": each.name, "status": each.state, "nodes": [*each.nodes], "problem": each.problem}
        for each in (found[name] for name in body.names)
    ]
