"""Keeps Miles from training on an invalid reward, and scores 0 if a policy wrecks its sandbox.

It goes beside run-openenv-tbench2.py. docs/miles.md says how to switch it on.
"""

import asyncio
import dataclasses
import logging
import os
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import httpx
import openenv_e2b_agent_function
import tb2_sandbox_e2b
from miles.rollout.filter_hub.base_types import DynamicFilterOutput

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Episode:
    """Stands in for OpenEnv's client, since Miles returns None for a failure of any kind."""

    sandbox_id: str | None = None
    env: Any = None
    has_acted: bool = False
    """The policy has sent a command. No failure before that is its doing."""
    was_evaluated: bool = False
    no_reward: str | None = None
    """Why the environment server gave no reward after the policy had acted."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    async def step(self, action: Any) -> Any:
        self.has_acted |= action.action_type == "exec"
        try:
            result = await self.env.step(action)
        except Exception as error:
            self._note_failure(error)
            raise
        if action.action_type == "evaluate":
            self.was_evaluated = True
            if result.observation.error or result.reward is None:
                self._note_failure(result.observation.error)
        return result

    def _note_failure(self, error: object) -> None:
        if self.has_acted:
            self.no_reward = f"the environment server failed: {error!a:.300}"


# Miles starts a sandbox in a thread, which inherits its episode's context.
_episode: ContextVar[_Episode] = ContextVar("episode")


def _start_noted(task_id: str, tasks_dir: str) -> tuple[Any, str]:
    sandbox, url = tb2_sandbox_e2b.create_task_sandbox(Path(tasks_dir, task_id))
    _episode.get().sandbox_id = sandbox.sandbox_id
    try:
        # The SDK's deadline kills the shell that launched the server, which lives on. On a busy
        # host, that timeout would make the episode `starved`, so the shell ends here instead.
        for launch in sandbox.commands.list():
            sandbox.commands.kill(launch.pid)
    except Exception:
        tb2_sandbox_e2b.kill_sandbox(sandbox)
        raise
    return lambda: tb2_sandbox_e2b.kill_sandbox(sandbox), url


@asynccontextmanager
async def _watched_env(*arguments: Any) -> Any:
    """Tells aenv how an episode failed before Miles kills its sandbox, so the verdict has that."""
    episode, timed_out = _episode.get(), False
    async with _miles_env(*arguments) as episode.env:
        try:
            yield episode
        except (asyncio.CancelledError, asyncio.TimeoutError):  # noqa: UP041 - for Python 3.10
            timed_out = True
            raise
        finally:
            # aenv refuses this if somebody else has killed or paused the sandbox.
            if episode.no_reward or timed_out:
                ending = {"phase": "done", "noReward": episode.no_reward, "timedOut": timed_out}
                await _call("POST", f"sandboxes/{episode.sandbox_id}/phase", ending)


_backend = dataclasses.replace(openenv_e2b_agent_function.BACKEND, start_sandbox=_start_noted)
_miles_env, _backend.episode_env = _backend.episode_env, _watched_env


async def _call(method: str, path: str, body: object = None) -> Any:
    """The reply's JSON, or None if the call failed."""
    url = f"{os.environ['E2B_API_URL'].rstrip('/')}/aenv/v1/{path}"
    headers = {"X-API-Key": tb2_sandbox_e2b.resolve_api_key()}
    try:
        async with httpx.AsyncClient(timeout=120) as http:
            reply = await http.request(method, url, json=body, headers=headers)
        return reply.raise_for_status().json()
    except httpx.HTTPError as error:
        _log.warning("%s %s failed: %r", method, path, error)
        return None


async def _verdict(episode: _Episode) -> dict[str, Any]:
    record = episode.sandbox_id and await _call("GET", f"records/{episode.sandbox_id}")
    if not record:
        return {"valid": False, "forfeited": False, "causes": [], "reason": "it has no record"}
    if record["verdict"]["causes"] == ["server_restarted"] and episode.was_evaluated:
        # The episode is one WebSocket, and its last reply shows that it outlived the restart.
        causes, reason = (["no_reward"], episode.no_reward) if episode.no_reward else ([], "")
        return {"valid": True, "forfeited": bool(causes), "causes": causes, "reason": reason}
    return record["verdict"]


async def run(*arguments: Any, **options: Any) -> dict[str, Any]:
    """The agent function. What it returns becomes the sample's metadata."""
    _episode.set(episode := _Episode())
    result = await _backend.run(*arguments, **options)
    verdict = await _verdict(episode)
    if verdict["forfeited"] and episode.has_acted:
        result = {"exit_status": "forfeited", **(result or {}), "reward": 0.0}
    return {
        **(result or {}),
        "aenv_sandbox": episode.sandbox_id,
        "aenv_verdict": verdict,
        "aenv_usable": verdict["valid"] and result is not None,
    }


def keep_group(args: Any, samples: list[Any], **_: Any) -> DynamicFilterOutput:
    """The filter. One bad sample would skew its group's advantages, so the group goes."""
    flat = [one for each in samples for one in (each if isinstance(each, list) else [each])]
    keep = all(one.metadata.get("aenv_usable") and one.status.name != "ABORTED" for one in flat)
    return DynamicFilterOutput(keep=keep, reason=None if keep else "aenv_unusable")
