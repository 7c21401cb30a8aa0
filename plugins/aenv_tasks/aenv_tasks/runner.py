"""Builds many tasks at once, and runs their episodes. One's failure does not stop the others."""

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from aenv_client.environments.api import Api
from aenv_client.environments.packages import TaskPackages
from aenv_client.errors import AenvError
from aenv_core.host.rate_limits import RateLimiter
from aenv_tasks.building import (
    Buildable,
    BuiltEnvironment,
    build_environment,
    read_environments,
    saved_build_log,
    time_limit,
)
from aenv_tasks.errors import TaskError, describe
from aenv_tasks.harbor import differences
from aenv_tasks.jobs import BuiltTask, Jobs
from aenv_tasks.miles import BUILD_SECONDS
from aenv_tasks.prebuilding import NamedRecipe, build_for_harbor, build_named
from aenv_tasks.progress import JobLog, ProgressDisplay
from aenv_tasks.results import BuiltTemplate, TaskResult
from aenv_tasks.task import Task, load_task

T = TypeVar("T")
Work = Callable[[BuiltTask], Awaitable[object]]

_KILL_SECONDS = 15
_RATE_LIMIT_SECONDS = 7200


@dataclass(frozen=True)
class Runner:
    """Runs the jobs of all tasks."""

    api: Api
    progress: ProgressDisplay
    at_once: int
    """How many jobs run at once."""
    rebuild: bool
    harbor: bool
    logs: Path | None
    _run_label: Mapping[str, str] = field(default_factory=lambda: {"aenv.check": uuid.uuid4().hex})
    _limiter: RateLimiter = field(default_factory=RateLimiter)

    @cached_property
    def _slots(self) -> asyncio.Semaphore:
        return asyncio.Semaphore(self.at_once)

    async def run(self, folders: Mapping[str, Path], work: Work | None) -> list[TaskResult]:
        """Build each task, and then give it to `work`."""
        results = [TaskResult(name) for name in folders]
        remaining = iter(results)

        async def work_through() -> None:
            for result in remaining:
                await self._run_task(folders[result.task], result, work)

        try:
            # Unlike `gather`, a cancelled task group waits for every episode's clean-up.
            async with asyncio.TaskGroup() as group:
                # Enough tasks to keep all slots busy. The others are not read before their turn.
                for _ in range(min(2 * self.at_once, len(results))):
                    group.create_task(work_through())
        except asyncio.CancelledError:
            # An episode that was cancelled during its own create or kill leaves a sandbox.
            with contextlib.suppress(AenvError, TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await self.api.kill_run(self._run_label)
            raise
        return results

    async def build_named(self, recipes: Mapping[str, NamedRecipe | TaskError]) -> list[TaskResult]:
        results = [TaskResult(name) for name in recipes]
        async with asyncio.TaskGroup() as group:
            for result in results:
                group.create_task(self._build_named(recipes[result.task], result))
        return results

    async def _build_named(self, recipe: NamedRecipe | TaskError, result: TaskResult) -> None:
        if isinstance(recipe, TaskError):
            result.errors.append(describe(recipe))
        else:
            async with self._jobs(result).job("build") as job_log, saved_build_log(job_log) as log:
                build = partial(build_named, self.api, recipe, self.rebuild, log, job_log)
                result.built = await self._paced(build, job_log, BUILD_SECONDS, "Miles' own limit")
        self.progress.advance(has_failed=bool(result.errors))

    async def _run_task(self, folder: Path, result: TaskResult, work: Work | None) -> None:
        try:
            task, wanted = await asyncio.to_thread(_read, folder, result, work is not None)
        except Exception as error:
            result.errors.append(describe(error))
        else:
            if built := await self._build(task, wanted, result):
                async with asyncio.TaskGroup() as group:
                    if work:
                        working = self._work_on(task, built, result, work)
                        group.create_task(_noting_errors(working, result))
                    if self.harbor:
                        group.create_task(self._prebuild_for_harbor(task, built, result))
        self.progress.advance(has_failed=bool(result.errors))

    async def _work_on(
        self, task: Task, built: Sequence[BuiltEnvironment], result: TaskResult, work: Work
    ) -> None:
        packages = await TaskPackages.of(task.folder, task.metadata)
        labels = await packages.replay_labels(self.api)
        await work(
            BuiltTask(self.api, task, built, self._jobs(result), self._run_label, packages, labels)
        )

    def _jobs(self, result: TaskResult) -> Jobs:
        return Jobs(result, self.progress, self._slots, self.logs)

    async def _paced(
        self, build: Callable[[], Awaitable[T]], job_log: JobLog, seconds: float, *name: str
    ) -> T:
        """Repeats a build that a registry's rate limit has failed. Each try has `seconds`."""

        async def attempt() -> T:
            async with time_limit(seconds, *name):
                return await build()

        def say(line: str) -> None:
            job_log.show(line)
            self.progress.say(line)

        return await self._limiter.run(attempt, _RATE_LIMIT_SECONDS, say)

    async def _build(
        self, task: Task, wanted: Sequence[Buildable], result: TaskResult
    ) -> list[BuiltEnvironment]:
        """Gives all of the task's environments, or none."""
        built = []
        async with self._jobs(result).job("build") as job_log, saved_build_log(job_log) as log:
            for each in wanted:
                build = partial(build_environment, self.api, each, self.rebuild, log, job_log)
                seconds = task.config.environment.build_timeout_sec
                built.append(await self._paced(build, job_log, seconds))
            plan = built[0].plan
            reused = all(one.is_reused for each in built for one in each.plan.templates.values())
            result.built = BuiltTemplate(plan.templates[plan.main].name, reused)
        return built if result.built else []

    async def _prebuild_for_harbor(
        self, task: Task, built: Sequence[BuiltEnvironment], result: TaskResult
    ) -> None:
        async with self._jobs(result).job("harbor") as job_log, saved_build_log(job_log) as log:
            for each in built:
                try:
                    build = partial(build_for_harbor, self.api, each.source, self.rebuild, log)
                    await self._paced(build, job_log, task.config.environment.build_timeout_sec)
                except Exception as error:
                    cause = each.prefix + describe(error)
                    job_log.warn(f"Harbor's E2B environment cannot build it: {cause}")
                    return
                for found in differences(each.source, each.log_start):
                    job_log.warn(f"differs in Harbor's E2B environment: {each.prefix}{found}")


async def _noting_errors(work: Awaitable[object], result: TaskResult) -> None:
    try:
        await work
    except Exception as error:
        result.errors.append(describe(error))


def _read(folder: Path, result: TaskResult, for_episodes: bool) -> tuple[Task, list[Buildable]]:
    task = load_task(result.task, folder, result.warnings.append)
    for step in task.steps if for_episodes else ():
        task.test_script(step)
    return task, read_environments(task, for_episodes=for_episodes)
