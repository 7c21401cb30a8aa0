"""One run of a task, by Harbor's rules. Each step is set up, solved or not, and graded."""

import posixpath
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from aenv_client.environments.api import Api
from aenv_client.environments.beside import with_verifier
from aenv_client.environments.errors import SandboxForfeitedError
from aenv_client.environments.reference import Reference, ReferenceRun, excusing
from aenv_client.environments.sandbox import TrialSandbox
from aenv_client.results import RecordProblem
from aenv_tasks.artifacts import Artifacts
from aenv_tasks.building import BuiltEnvironment
from aenv_tasks.errors import TaskError
from aenv_tasks.progress import JobLog
from aenv_tasks.results import EpisodeScore
from aenv_tasks.rewards import mean_reward, reaches
from aenv_tasks.scripts import MAX_LOG_BYTES, SOLVE, Scripts, TimeLimitError, Timing
from aenv_tasks.steps import EnvironmentSource, Step
from aenv_tasks.task import Task
from aenv_tasks.verification import Grade, Verification, remove_tests
from aenv_tasks.workspace import (
    Workspace,
    describe_end,
    open_beside,
    open_end_state,
    open_workspace,
)


@dataclass(frozen=True)
class EndState:
    """A snapshot of a sandbox as its agent left it after `step`."""

    snapshot: str
    step: Step
    has_memory: bool


@dataclass(frozen=True)
class Episode:
    api: Api
    task: Task
    environments: Sequence[BuiltEnvironment]
    is_solved: bool
    """Whether a solution runs. If not, the agent does nothing."""
    labels: Mapping[str, str]
    job_log: JobLog
    stand_in: str | None = None
    """A script that runs in each step, in place of the reference solution."""
    reference: Reference | None = None
    """For a stand-in or an end state. Without this, no tampering is excused."""
    is_defended: bool = True
    """If False, the server is told of no phase, and so defends nothing."""
    sandboxes: list[TrialSandbox] = field(default_factory=list)
    """Those that the episode has started, each with its last record."""
    excused: list[RecordProblem] = field(default_factory=list)
    """The reference solution's own changes to the verifier's tools."""
    timings: list[Timing] = field(default_factory=list)
    on_agent_end: Callable[[TrialSandbox, Step], Awaitable[None]] | None = None
    """Is called in each step, before anything is collected or graded."""
    end_state: EndState | None = None
    """If given, no agent runs, and the episode only grades a copy of this."""

    @property
    def _scripts(self) -> Scripts:
        return Scripts(self.task, self.job_log, self.timings)

    @property
    def _is_reference(self) -> bool:
        return self.is_solved and not self.stand_in and not self.end_state

    async def run(self) -> EpisodeScore:
        """Raises TaskError, BuildError, or RuntimeRequestError for a fault of the platform."""
        for step in self.task.steps if self._is_reference else ():
            self.task.solve_script(step)
        grades: dict[str, Grade] = {}
        try:
            if self.end_state:
                grades[self.end_state.step.name] = await self._grade_end_state(self.end_state)
            else:
                await self._run_steps(grades)
        except (SandboxForfeitedError, TaskError):
            if not self.is_solved or not self._forfeit:
                raise
        scores = {name: grade.score for name, grade in grades.items()}
        if forfeit := self._forfeit:
            if not self.is_solved:  # no agent can be to blame
                raise TaskError(forfeit)
            who = self.end_state.snapshot if self.end_state else "the solution"
            self.job_log.warn(f"{who} scores 0: {forfeit}")
            return EpisodeScore(0, {}, forfeit)
        rewards = [grade.rewards for grade in grades.values()]
        return EpisodeScore(
            mean_reward(rewards[-1:] if self._counts_final_step else rewards), scores
        )

    @property
    def _forfeit(self) -> str | None:
        return next(filter(None, (each.forfeit for each in self.sandboxes)), None)

    @property
    def _counts_final_step(self) -> bool:
        return self.task.config.multi_step_reward_strategy == "final"

    async def _run_steps(self, grades: dict[str, Grade]) -> None:
        async with AsyncExitStack() as agents_life:
            agent = await agents_life.enter_async_context(self._open(self.task.source))
            if check := self.task.config.environment.healthcheck:
                self.job_log.show("healthcheck")
                if failure := await agent.health_failure(check):
                    raise TaskError(failure)
            previous = None
            for step in self.task.steps:
                if step.name and (failure := await self._set_up(agent, step, previous)):
                    # A step may well need the work of earlier ones. Harbor counts those alone.
                    if grades and not self.is_solved and not self._counts_final_step:
                        break
                    raise TaskError(f"step {step.name}: {failure}")
                if self.is_defended:
                    await agent.environment.sandbox.set_phase("agent")
                timed_out = self.is_solved and await self._solve(agent, step)
                troubles = await agent.troubles() if self.is_solved else []
                if self.on_agent_end:
                    await self.on_agent_end(agent.environment.sandbox, step)
                grades[step.name] = grade = await self._grade(agent, step, agents_life, timed_out)
                for trouble in troubles if grade.score.reward < 1 else ():
                    self.job_log.warn(trouble)
                if not reaches(grade.rewards, step.min_reward):
                    self._warn_if_solved(f"step {step.name} is below its min_reward")
                    break
                previous = step

    async def _grade_end_state(self, state: EndState) -> Grade:
        """The agent's phase must not begin anew: the snapshot has the note of its beginning."""
        seconds = self.task.config.environment.build_timeout_sec
        opening = open_end_state(
            self.api, self._agents_environment, state.snapshot, self.labels, seconds, self.job_log
        )
        async with AsyncExitStack() as agents_life:
            agent = await agents_life.enter_async_context(opening)
            self.sandboxes.append(agent.environment.sandbox)
            if lacks_memory := not state.has_memory:
                words = f"{state.snapshot} has no memory, so it is graded without its processes"
                self.job_log.warn(words)
            grade = await self._grade(agent, state.step, agents_life, timed_out=False)
        if lacks_memory and self.is_solved and grade.score.reward < 1 and not self._forfeit:
            raise TaskError(f"{words}, and its reward of {grade.score.reward:g} may be false")
        return grade

    @property
    def _agents_environment(self) -> BuiltEnvironment:
        built, beside = self._built(self.task.source), self.task.beside
        if not beside:
            return built
        return replace(built, plan=with_verifier(built.plan, self._built(beside).plan))

    def _built(self, source: EnvironmentSource) -> BuiltEnvironment:
        return next(each for each in self.environments if each.source == source)

    @asynccontextmanager
    async def _open(
        self, source: EnvironmentSource, agent: Workspace | None = None, is_last_step: bool = False
    ) -> AsyncIterator[Workspace]:
        """With `agent`, the environment is a verifier's."""
        built, seconds = self._built(source), self.task.config.environment.build_timeout_sec
        if self.task.beside and agent:
            opening = open_beside(
                agent, built, self.labels, seconds, self.job_log, is_last_step=is_last_step
            )
        else:
            built = built if agent else self._agents_environment
            opening = open_workspace(self.api, built, self.labels, seconds, self.job_log)
        async with opening as workspace:
            self.sandboxes.append(workspace.environment.sandbox)
            yield workspace

    def _warn_if_solved(self, warning: str) -> None:
        """For what is to be expected where the agent has done nothing."""
        if self.is_solved:
            self.job_log.warn(warning)

    async def _set_up(self, agent: Workspace, step: Step, previous: Step | None) -> str | None:
        """Make the sandbox ready for one of `[[steps]]`. Returns what failed, if anything did."""
        await agent.empty_folder("/logs/agent")
        if previous and not previous.verifier_source:
            await remove_tests(agent)
        files, user = step.folder / "workdir", step.solution.user
        if files.is_dir():
            workdir = await agent.current_folder(user)
            await agent.environment.upload(files, workdir)
            if (files / "setup.sh").is_file():
                self.job_log.show(self.task.shown(files / "setup.sh"))
                script = posixpath.join(workdir, "setup.sh")
                await self._scripts.upload(agent, files / "setup.sh", script)
                outcome = await agent.run(f"bash {shlex.quote(script)} 2>&1", user)
                await self.job_log.save(f"{step.name}/setup", outcome.stdout[-MAX_LOG_BYTES:])
                if outcome.status:
                    return f"setup.sh {describe_end(outcome)}"
        return await agent.health_failure(step.healthcheck, user) if step.healthcheck else None

    async def _solve(self, agent: Workspace, step: Step) -> bool:
        """Returns whether a stand-in has used up its time."""
        if self.stand_in:
            await self._scripts.upload_text(agent, self.stand_in, SOLVE.path)
        else:
            await self._scripts.upload(agent, step.solution.folders[0], SOLVE.folder)
        shown = "the stand-in" if self.stand_in else self.task.solve_script(step)
        try:
            outcome, log = await self._scripts.run(agent, step, step.solution, SOLVE, shown)
        except TimeLimitError:
            if self.stand_in:
                return True
            await agent.environment.sandbox.finish(timed_out=True)
            raise
        # Only the verifier judges a solution.
        if outcome.status:
            self.job_log.warn(f"{shown} {describe_end(outcome, log)}")
        return False

    async def _grade(
        self, agent: Workspace, step: Step, agents_life: AsyncExitStack, timed_out: bool
    ) -> Grade:
        is_last_step = step is self.task.steps[-1] or self.end_state is not None
        is_last_use = step.verifier_source and step is self.task.steps[-1] and not self.task.beside
        with TemporaryDirectory(prefix="aenv-artifacts-") as folder:
            artifacts = Artifacts(step, Path(folder), self._warn_if_solved)
            await artifacts.collect(agent, may_stop_main=bool(is_last_use))
            if not step.verifier_source:
                return await self._verify(Verification(self._scripts, step, agent, None), timed_out)
            await agent.environment.sandbox.finish(timed_out=timed_out)
            if is_last_use:
                await agents_life.aclose()
            async with self._open(step.verifier_source, agent, is_last_step) as verifier:
                return await self._verify(Verification(self._scripts, step, verifier, artifacts))

    async def _verify(self, verification: Verification, timed_out: bool = False) -> Grade:
        if not self.is_defended:
            return await verification.run_undefended()
        instruction = self.task.instruction(verification.step)
        return await verification.run_defended(
            lambda grade: excusing(instruction, lambda: self._reference_run(grade)),
            has_agent_acted=self.is_solved,
            timed_out=timed_out,
        )

    async def _reference_run(self, grade: Grade | None) -> ReferenceRun:
        if self.stand_in or self.end_state:
            return await self.reference() if self.reference else ReferenceRun()
        records = filter(None, (each.record for each in self.sandboxes))
        found = [problem for record in records for problem in record.problems if problem.path]
        for each in found:
            self.job_log.warn(f"any agent may do as the solution does: {each.message}")
        self.excused.extend(found)
        # An untouched episode is to score 0, so only the solved one can show a forbidden need.
        return ReferenceRun(found, not self.is_solved or bool(grade and grade.score.reward >= 1))
