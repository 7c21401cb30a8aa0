"""Pauses, resumes and kills all the sandboxes that have some labels."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NotRequired

from pydantic import Field, StrictBool
from typing_extensions import TypedDict

from aenv_core.model.errors import AenvError, SandboxNotFoundError
from aenv_core.model.sandbox import Resumption, Sandbox, SandboxFilter, SandboxPage
from aenv_e2b_api.errors import Error, api_failure
from aenv_e2b_api.rest.pauses import resume_timeout
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.schema import Message, Seconds

_AT_ONCE = 16


class Run(Message):
    metadata: dict[str, str] = Field(min_length=1)
    """A sandbox must have all of these."""


class RunPausing(Run):
    memory: StrictBool = True


class RunResuming(Run):
    timeout: Seconds = 300
    """By default, each gets its own timeout if that is longer."""


class Outcome(TypedDict):
    sandboxID: str
    error: NotRequired[Error]


@route("POST /aenv/v1/runs/pause")
async def pause_run(call: ApiCall, body: RunPausing) -> list[Outcome]:
    """Pause the running sandboxes that have these labels."""
    # A sandbox that is paused on its way to another node would come back by itself.
    running = [each for each in await _labelled(call, body) if not each.pause or each.is_displaced]
    return await for_each(
        running, lambda each: call.sandboxes.pause(call.owner, each, memory=body.memory)
    )


@route("POST /aenv/v1/runs/resume")
async def resume_run(call: ApiCall, body: RunResuming) -> list[Outcome]:
    """Resume the paused sandboxes that have these labels."""
    paused = {each.id: each for each in await _labelled(call, body) if each.pause}

    async def resume(sandbox_id: str) -> None:
        seconds = body.timeout
        if "timeout" not in body.model_fields_set:
            seconds = resume_timeout(paused[sandbox_id], seconds)
        await call.sandboxes.resume(call.owner, sandbox_id, Resumption(seconds))

    return await for_each(paused.values(), resume)


@route("POST /aenv/v1/runs/kill")
async def kill_run(call: ApiCall, body: Run) -> list[Outcome]:
    """Kill the sandboxes that have these labels, running or paused."""
    return await for_each(
        await _labelled(call, body), lambda each: call.sandboxes.kill(call.owner, each)
    )


async def _labelled(call: ApiCall, run: Run) -> Sequence[Sandbox]:
    return await call.sandboxes.search(
        call.owner, SandboxFilter(labels=run.metadata), SandboxPage()
    )


async def for_each(
    sandboxes: Iterable[Sandbox], change: Callable[[str], Awaitable[object]]
) -> list[Outcome]:
    """Change each sandbox, even if others fail. A sandbox that has ended meanwhile is left out."""
    waiting = iter(sandboxes)
    outcomes: list[Outcome] = []

    async def change_some() -> None:
        for sandbox in waiting:
            try:
                await change(sandbox.id)
                outcomes.append({"sandboxID": sandbox.id})
            except SandboxNotFoundError:
                pass
            except AenvError as error:
                outcomes.append({"sandboxID": sandbox.id, "error": api_failure(error).body})

    await asyncio.gather(*(change_some() for _ in range(_AT_ONCE)))
    return outcomes
