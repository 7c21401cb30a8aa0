"""An *end state* is a snapshot of a sandbox as its agent left it, which can be graded again."""

import hashlib
import re
import uuid
from collections.abc import Mapping
from contextlib import suppress

from aenv_client.environments.api import Api, patiently
from aenv_client.environments.environment import Environment
from aenv_client.environments.errors import BuildError
from aenv_client.environments.plan import Plan
from aenv_client.environments.sandbox import OnFull, TrialSandbox
from aenv_client.errors import NotFoundError, RefusedError
from aenv_client.wire import Json, segment

_CANNOT_SAVE = 422


def end_states_name(task: str) -> str:
    """The name of the snapshots of all the task's end states, which differ by their tags."""
    return f"ended-{_plain(task, 48)}"


def step_tag(step: str) -> str:
    """How the tags of a step's end states begin. A task without `[[steps]]` has the step ``."""
    return f"{_plain(step, 24)}." if step else "end."


def _plain(text: str, length: int) -> str:
    plain = re.sub(r"[^a-z0-9_-]", "-", text)[:length]
    digest = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]
    return plain if plain == text else f"{plain}-{digest}"


async def keep_end_state(sandbox: TrialSandbox, task: str, step: str) -> str:
    """Returns the snapshot's name and tag. It has no memory if that cannot be saved."""
    name = f"{end_states_name(task)}:{step_tag(step)}{sandbox.id}"

    async def take(*, memory: bool) -> None:
        body, key = {"name": name, "memory": memory}, uuid.uuid4().hex
        await sandbox.api.call("POST", f"/sandboxes/{sandbox.id}/snapshots", body, key)

    try:
        await take(memory=True)
    except RefusedError as error:
        if error.status != _CANNOT_SAVE:
            raise
        await take(memory=False)
    return name


async def list_end_states(api: Api, task: str) -> list[str]:
    """The names and tags of all the task's end states, the oldest first."""
    found = await patiently(lambda: api.snapshots(end_states_name(task)))
    return [each.snapshot_id for each in reversed(found)]


async def find_end_state(api: Api, snapshot: str) -> Json:
    """The server's description of the snapshot. Raises NotFoundError."""
    found: Json = await api.call("GET", f"/snapshots/{segment(snapshot)}")
    return found


async def delete_end_states(api: Api, task: str) -> None:
    with suppress(NotFoundError):
        await api.call("DELETE", f"/templates/{end_states_name(task)}")


async def start_end_state(
    api: Api,
    snapshot: str,
    plan: Plan,
    labels: Mapping[str, str],
    network: Mapping[str, object],
    on_full: OnFull | None = None,
) -> Environment:
    """A copy of an end state. Raises BuildError unless it has the sandboxes of `plan`."""
    request = {"templateID": snapshot, "metadata": labels, "network": network}
    sandbox = await TrialSandbox.create(api, request, on_full=on_full)
    async with sandbox.ending_on_failure():
        kept = [each["name"] for each in sandbox.connection.get("members", ())] or [plan.main]
        wanted = [each["name"] for each in plan.request.get("members", ())] or [plan.main]
        if kept[: len(wanted)] != wanted:
            raise BuildError(
                f"it has the sandboxes {', '.join(kept)}, but the task needs {', '.join(wanted)}"
            )
    return Environment(sandbox, plan)
