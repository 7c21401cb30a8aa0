"""Runs a task's present verifier on end states that were kept."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from aenv_client.environments.api import patiently
from aenv_client.environments.end_states import find_end_state, list_end_states, step_tag
from aenv_client.environments.errors import RuntimeRequestError
from aenv_client.environments.reference import Reference, ReferenceRun
from aenv_client.errors import NotFoundError
from aenv_client.wire import Json
from aenv_tasks.episode import EndState
from aenv_tasks.errors import TaskError, describe
from aenv_tasks.jobs import EPISODE_LABEL, BuiltTask, until_valid
from aenv_tasks.progress import JobLog
from aenv_tasks.results import EpisodeScore
from aenv_tasks.steps import Step
from aenv_tasks.task import Task


@dataclass
class Regrade:
    """What one end state has scored, each time."""

    snapshot: str
    step: str = ""
    episode: str | None = None
    """`solution`, `empty` or the name of Harbor's trial, while the server has its record."""
    rewards: list[float] = field(default_factory=list)
    forfeit: str | None = None
    """Why a reward is 0, whatever the verifier said."""
    errors: list[str] = field(default_factory=list)

    @property
    def is_flaky(self) -> bool:
        return len(set(self.rewards)) > 1

    @property
    def error(self) -> str | None:
        return "; ".join(dict.fromkeys(self.errors)) or None


async def regrade_task(built: BuiltTask, snapshots: Sequence[str], times: int) -> list[Regrade]:
    """With no `snapshots`, all the task's end states are graded, the oldest first."""
    if not snapshots:
        snapshots = await list_end_states(built.api, built.task.short_name)
    if not snapshots:
        built.jobs.result.warnings.append("it has no end state")
    reference = _reference_run_once(built)
    async with asyncio.TaskGroup() as group:
        runs = [
            group.create_task(regrade(built, each, times, reference))
            for each in dict.fromkeys(snapshots)
        ]
    return [each.result() for each in runs]


async def regrade(built: BuiltTask, snapshot: str, times: int, reference: Reference) -> Regrade:
    """Each grading has a new copy of the end state."""
    try:
        found = await find_end_state(built.api, snapshot)
        step = _step_of(built.task, found["snapshotID"])
        state = EndState(found["snapshotID"], step, found["hasMemory"])
        result = Regrade(state.snapshot, state.step.name, await _episode_of(built, found))
    except Exception as error:
        return Regrade(snapshot, errors=[describe(error)])

    async def run(job_log: JobLog) -> EpisodeScore:
        episode, is_solved = built.episode("regrade", job_log), result.episode != "empty"
        return await replace(
            episode, is_solved=is_solved, end_state=state, reference=reference
        ).run()

    async def grade(number: int) -> None:
        name = f"regrade/{state.snapshot.replace(':', '.')}/{number}"
        async with built.jobs.job(name, result.errors) as job_log:
            score = await until_valid(partial(run, job_log))
            result.rewards.append(score.reward)
            result.forfeit = result.forfeit or score.forfeit

    async with asyncio.TaskGroup() as group:
        for number in range(1, times + 1):
            group.create_task(grade(number))
    return result


def _step_of(task: Task, snapshot: str) -> Step:
    name, _, tag = snapshot.partition(":")
    for step in task.steps:
        if tag.startswith(step_tag(step.name)):
            return step
    if len(task.steps) == 1 and not name.startswith("ended-"):  # the user has taken it
        return task.steps[0]
    beginnings = " or ".join(step_tag(step.name) for step in task.steps)
    raise TaskError(f"it is of no step that the task has: its tag must begin with {beginnings}")


async def _episode_of(built: BuiltTask, snapshot: Json) -> str | None:
    with suppress(NotFoundError):  # a snapshot outlives its sandbox's record
        labels = (await patiently(lambda: built.api.record(snapshot["sandboxID"]))).labels
        return labels.get(EPISODE_LABEL) or labels.get("harbor.trial")
    return None


def _reference_run_once(built: BuiltTask) -> Reference:
    """The solution runs only if an end state is accused, and in the slot of the job that asks."""
    task, lock = built.task, asyncio.Lock()
    found: ReferenceRun | None = None

    async def run() -> ReferenceRun:
        nonlocal found
        if not all((step.solution.folders[-1] / "solve.sh").is_file() for step in task.steps):
            return ReferenceRun()
        async with lock:
            if found is None:
                silent = JobLog(lambda _: None, lambda _: None, None)
                episode = built.episode("solution", silent)
                try:
                    score = await episode.run()
                except Exception as error:
                    words = f"the reference solution's run failed: {describe(error)}"
                    raise RuntimeRequestError(words) from error
                found = ReferenceRun(episode.excused, score.reward >= 1)
        return found

    return run
