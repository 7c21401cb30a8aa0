"""Keeps Miles from training on an episode that has no verdict, or that the platform harmed.

It goes beside run-openenv-tbench2.py. docs/miles.md says how to switch it on.
"""

import dataclasses
import logging
import os
from contextvars import ContextVar
from pathlib import Path

import httpx
import openenv_e2b_agent_function
import tb2_sandbox_e2b
from miles.rollout.filter_hub.base_types import DynamicFilterOutput

_log = logging.getLogger(__name__)
# Miles starts a sandbox in a thread, which inherits its episode's context.
_sandbox_ids = ContextVar("sandbox_ids")


def _start_noted(task_id, tasks_dir):
    sandbox, url = tb2_sandbox_e2b.create_task_sandbox(Path(tasks_dir, task_id))
    _sandbox_ids.get().append(sandbox.sandbox_id)
    return lambda: tb2_sandbox_e2b.kill_sandbox(sandbox), url


_backend = dataclasses.replace(openenv_e2b_agent_function.BACKEND, start_sandbox=_start_noted)


async def _platform_problems(sandbox_id):
    url = f"{os.environ['E2B_API_URL'].rstrip('/')}/aenv/v1/records/{sandbox_id}"
    try:
        async with httpx.AsyncClient(timeout=60) as http:
            reply = await http.get(url, headers={"X-API-Key": tb2_sandbox_e2b.resolve_api_key()})
        problems = reply.raise_for_status().json()["problems"]
        return {problem["kind"] for problem in problems if problem["fault"] == "platform"}
    except httpx.HTTPError as error:
        _log.warning("no record of sandbox %s: %r", sandbox_id, error)
        return {"no_record"}


async def run(*arguments, **options):
    """The agent function. What it returns becomes the sample's metadata."""
    ids = []
    _sandbox_ids.set(ids)
    result = await _backend.run(*arguments, **options)
    sandbox_id = ids[-1] if ids else None
    problems = await _platform_problems(sandbox_id) if sandbox_id else {"no_record"}
    if result is not None and result.get("exit_status") != "timeout":
        # The episode is one WebSocket, and its verdict shows that it outlived the restart.
        problems.discard("server_restarted")
    usable = result is not None and not problems
    return {**(result or {}), "aenv_sandbox": sandbox_id, "aenv_usable": usable}


def keep_group(args, samples, **_):
    """The filter. One bad sample would skew its group's advantages, so the group goes."""
    flat = [one for each in samples for one in (each if isinstance(each, list) else [each])]
    keep = all(one.metadata.get("aenv_usable") and one.status.name != "ABORTED" for one in flat)
    return DynamicFilterOutput(keep=keep, reason=None if keep else "aenv_unusable")
