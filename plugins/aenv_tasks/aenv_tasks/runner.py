"""Builds and checks many tasks at once. A failure stays with its task."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from e2b import AsyncSandbox, SandboxNotFoundException, SandboxNotRunningException

from aenv_tasks.building import Built, Log, Plan, Templates
from aenv_tasks.cancelling import cancellable
from aenv_tasks.config import resolve_env
from aenv_tasks.diagnosis import Score, closing_lines, find_broken
from aenv_tasks.episode import SOLVE_SCRIPT, TEST_SCRIPT, Episode
from aenv_tasks.errors import TaskError, describe
from aenv_tasks.harbor import differences, sdk_template
from aenv_tasks.journal import Journal
from aenv_tasks.lease import LEASE_SECONDS, leased
from aenv_tasks.miles import BUILD_SECONDS
from aenv_tasks.progress import Progress
from aenv_tasks.recipe import Recipe, make_recipe
from aenv_tasks.task import Task, load_task

_Build = Callable[[Log], Awaitable[Built]]


@dataclass
class Outcome:
    task: str
    built: Built | None = None
    rewards: dict[str, float] = field(default_factory=dict)
    """By episode: `solution` and `empty`."""
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def error(self) -> str | None:
        # Sorted, so that it does not matter which episode failed first.
        return "; ".join(sorted(self.errors, reverse=True)) or None

    @property
    def is_sound(self) -> bool:
        return self.rewards == {"solution": 1, "empty": 0}

    def settle(self, scores: Mapping[str, Score]) -> None:
        """Turn the episodes' scores into rewards, or errors where the verifier broke."""
        broken = find_broken(scores)
        for kind, score in scores.items():
            if kind in broken:
                self.errors.append(
                    f"{kind}: {TEST_SCRIPT} wrote 0 after a tool failed: {broken[kind]}"
                )
                continue
            self.rewards[kind] = score.reward
            if kind == "solution" and score.reward == 0:
                self.warnings.append(f"the solution scores 0: {closing_lines(score.log)}")


class Runner:
    def __init__(
        self,
        templates: Templates,
        progress: Progress,
        *,
        jobs: int,
        harbor: bool,
        logs: Path | None,
    ) -> None:
        self._templates = templates
        self._client = templates.client
        self._progress = progress
        self._slots = asyncio.Semaphore(jobs)
        self._harbor = harbor
        self._logs = logs

    async def run(self, folders: Mapping[str, Path], *, check: bool) -> list[Outcome]:
        outcomes = [Outcome(name) for name in folders]
        # A task group, because it waits for every episode's clean-up when it is cancelled.
        async with asyncio.TaskGroup() as group:
            for outcome in outcomes:
                group.create_task(self._handle(folders[outcome.task], outcome, check))
        return outcomes

    async def run_plans(self, plans: Mapping[str, Plan | TaskError]) -> list[Outcome]:
        outcomes = [Outcome(name) for name in plans]
        async with asyncio.TaskGroup() as group:
            for outcome in outcomes:
                group.create_task(self._handle_plan(plans[outcome.task], outcome))
        return outcomes

    async def _handle_plan(self, plan: Plan | TaskError, outcome: Outcome) -> None:
        if isinstance(plan, TaskError):
            outcome.errors.append(describe(plan))
        else:
            async with self._job(outcome, "build") as journal:
                build = partial(self._templates.from_plan, plan)
                outcome.built = await _build(build, journal, BUILD_SECONDS, "Miles' own limit")
                outcome.warnings += (f"build: {warning}" for warning in outcome.built.warnings)
        self._progress.advance()

    async def _handle(self, folder: Path, outcome: Outcome, check: bool) -> None:
        try:
            task = await asyncio.to_thread(load_task, outcome.task, folder, outcome.warnings.append)
            recipe = await asyncio.to_thread(make_recipe, task)
            if check:
                _require(task, TEST_SCRIPT)
        except Exception as error:
            outcome.errors.append(describe(error))
        else:
            async with self._job(outcome, "build") as journal:
                build = partial(self._templates.from_dockerfile, recipe)
                outcome.built = await _build_task(task, build, journal)
            if built := outcome.built:
                outcome.warnings += (f"build: {warning}" for warning in built.warnings)
                scores: dict[str, Score] = {}
                async with asyncio.TaskGroup() as group:
                    for kind in ("solution", "empty") if check else ():
                        group.create_task(self._score(task, recipe, built, kind, outcome, scores))
                    if self._harbor:
                        group.create_task(self._prebuild_for_harbor(task, recipe, built, outcome))
                await asyncio.to_thread(outcome.settle, scores)
        self._progress.advance()

    @contextlib.asynccontextmanager
    async def _job(self, outcome: Outcome, kind: str) -> AsyncIterator[Journal]:
        log_folder = self._logs / outcome.task / kind if self._logs else None
        async with self._slots:
            with self._progress.row(f"{outcome.task} {kind}") as doing:
                try:
                    yield Journal(doing, outcome.warnings.append, log_folder)
                except (SandboxNotFoundException, SandboxNotRunningException) as error:
                    cause = describe(error).partition(": The sandbox was killed")[0]
                    outcome.errors.append(f"{kind}: lost the sandbox: {cause}")
                except Exception as error:
                    outcome.errors.append(f"{kind}: {describe(error)}")

    async def _prebuild_for_harbor(
        self, task: Task, recipe: Recipe, built: Built, outcome: Outcome
    ) -> None:
        async with self._job(outcome, "harbor") as journal:
            try:
                build = partial(self._templates.from_sdk, sdk_template(task), recipe)
                await _build_task(task, build, journal)
            except Exception as error:
                journal.warn(f"Harbor's E2B environment cannot build it: {describe(error)}")
            else:
                for difference in differences(task, built.log_start):
                    journal.warn(f"differs in Harbor's E2B environment: {difference}")

    async def _score(
        self,
        task: Task,
        recipe: Recipe,
        built: Built,
        kind: str,
        outcome: Outcome,
        scores: dict[str, Score],
    ) -> None:
        async with self._job(outcome, kind) as journal:
            if kind == "solution":
                _require(task, SOLVE_SCRIPT)
            create = partial(self._create, task, built, kind)
            wait_seconds = task.config.environment.build_timeout_sec
            journal.doing("starting a sandbox")
            async with leased(create, wait_seconds, journal.warn) as sandbox:
                episode = Episode(sandbox, task, recipe.workdir, journal)
                await cancellable(episode.prepare())
                if kind == "solution":
                    await cancellable(episode.solve())
                scores[kind] = await cancellable(episode.verify())

    def _create(self, task: Task, built: Built, kind: str) -> Awaitable[AsyncSandbox]:
        environment = task.config.environment
        return self._client.AsyncSandbox.create(
            built.reference,
            timeout=LEASE_SECONDS,
            metadata={"aenv.task": task.name, "aenv.episode": kind},
            envs=resolve_env(environment.env, os.environ),
            allow_internet_access=environment.network_mode == "public",
        )


async def _build_task(task: Task, build: _Build, journal: Journal) -> Built:
    limit = task.config.environment.build_timeout_sec
    return await _build(build, journal, limit, "build_timeout_sec")


async def _build(build: _Build, journal: Journal, limit: float, limit_name: str) -> Built:
    lines: list[str] = []

    def log(line: str) -> None:
        lines.append(f"{line}\n")
        journal.doing(line)

    try:
        async with asyncio.timeout(limit) as deadline:
            return await cancellable(build(log))
    except TimeoutError:
        if not deadline.expired():
            raise
        raise TaskError(f"timed out after {limit:g} s ({limit_name})") from None
    finally:
        if lines:
            await journal.keep("build", "".join(lines))


def _require(task: Task, script: str) -> None:
    if not (task.folder / script).is_file():
        raise TaskError(f"{script} is missing")
