"""A running environment, made ready and driven as Harbor does it."""

import asyncio
import contextlib
import posixpath
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from aenv_client.environments.api import Api, patiently
from aenv_client.environments.beside import has_template, start_beside
from aenv_client.environments.commands import Command, Outcome
from aenv_client.environments.end_states import start_end_state
from aenv_client.environments.environment import Environment
from aenv_client.environments.sandbox import OnFull
from aenv_client.environments.starting import start
from aenv_client.environments.task import COMPOSE_FILE, LOG_FOLDERS
from aenv_tasks.building import BuiltEnvironment, time_limit
from aenv_tasks.dockerfile import final_workdir, instructions_of
from aenv_tasks.errors import TaskError
from aenv_tasks.progress import JobLog
from aenv_tasks.schema import Healthcheck
from aenv_tasks.steps import EnvironmentSource
from aenv_tasks.text import with_last_output

_SETUP_SECONDS = 600


def describe_end(outcome: Outcome, log: str | None = None) -> str:
    """How a command ended. `log` is its output, if that went to a file."""
    words = "timed out" if outcome.status is None else f"exited with {outcome.status}"
    return with_last_output(words, log or outcome.stdout + outcome.stderr)


@dataclass
class Workspace:
    """Commands run in the main service, in the task's working directory."""

    environment: Environment
    source: EnvironmentSource
    workdir: str | None

    async def run(
        self,
        script: str,
        user: str | None = None,
        env: Mapping[str, str] | None = None,
        seconds: float | None = None,
    ) -> Outcome:
        argv = ["/bin/bash", "-c", script]  # without bash, the sandbox's agent runs sh
        return await self.environment.run(Command(argv, self.workdir, env or {}, user, seconds))

    async def as_root(self, script: str) -> str:
        """For set-up, which must succeed. Gives the output."""
        command = Command(["/bin/bash", "-c", script], "/", {}, "0", _SETUP_SECONDS)
        if (outcome := await self.environment.run(command)).status != 0:
            raise TaskError(f"`{script}` {describe_end(outcome)}")
        return outcome.stdout

    async def tail(self, path: str, size: int) -> str:
        """The end of a log, or nothing if the agent has removed it or the programs to read it."""
        argv = ["/bin/bash", "-c", f"[ -f {path} ] && tail -c {size} {path}"]
        return (await self.environment.run(Command(argv, "/", {}, "0", _SETUP_SECONDS))).stdout

    async def current_folder(self, user: str | None = None) -> str:
        return self.workdir or (await self.run("pwd", user)).stdout.rstrip("\n") or "/"

    async def make_open_folders(self, *paths: str) -> None:
        await self.as_root(f"mkdir -p {shlex.join(paths)} && chmod 777 {shlex.join(paths)}")

    async def empty_folder(self, path: str, *, is_open: bool = True) -> None:
        """The folder itself stays, since it may be a mount or a process's working directory."""
        script = (
            f'd={shlex.quote(path)}; if [ -L "$d" ] || [ ! -d "$d" ]; then rm -f "$d"; fi; '
            'mkdir -p "$d" && rm -rf "$d"/* "$d"/.[!.]* "$d"/..?*'
        )
        await self.as_root(f'{script} && chmod 777 "$d"' if is_open else script)

    @contextlib.asynccontextmanager
    async def network(self, rules: Mapping[str, object] | None) -> AsyncIterator[None]:
        """Use `rules` for one phase. An error ends the episode, so nothing is undone after one."""
        usual = self.source.config.network
        if rules is None or rules == usual:
            yield
            return
        await self.environment.sandbox.set_network(rules)
        yield
        await self.environment.sandbox.set_network(usual)

    async def troubles(self) -> list[str]:
        """What may explain a low reward, and is in no script's output."""
        sandbox = self.environment.sandbox
        with sandbox.noting_faults():
            record = await patiently(lambda: sandbox.api.record(sandbox.id))
        ended = [
            f"the service {name} has ended" for name in await self.environment.ended_services()
        ]
        return [*(each.message for each in record.problems if each.fault != "platform"), *ended]

    async def health_failure(self, check: Healthcheck, user: str | None = None) -> str | None:
        """Repeat `check` until it passes. If it never does, say how its last run ended."""
        grace_ends, failures = time.monotonic() + check.start_period_sec, 0
        while True:
            counts = time.monotonic() >= grace_ends
            outcome = await self.run(check.command, user, seconds=check.timeout_sec)
            if outcome.status == 0:
                return None
            failures += counts
            if counts and failures >= check.retries:
                return f"the healthcheck {describe_end(outcome)}"
            await asyncio.sleep(check.interval_sec if counts else check.start_interval_sec)


@contextlib.asynccontextmanager
async def open_workspace(
    api: Api, built: BuiltEnvironment, labels: Mapping[str, str], seconds: float, job_log: JobLog
) -> AsyncIterator[Workspace]:
    """Start the environment within `seconds`, and kill it after the block.

    If the platform had a fault meanwhile, RuntimeRequestError replaces the block's result or error.
    """

    def begin(network: Mapping[str, object], on_full: OnFull) -> Awaitable[Environment]:
        # Nothing is shared, so that a check also shows whether the task starts reliably.
        return start(api, built.plan, labels, network, None, share_as=None, on_full=on_full)

    environment = await _start(begin, built.source, seconds, job_log)
    async with environment.sandbox.ending_on_failure():
        yield await _prepared(environment, built.source, job_log)
    await environment.sandbox.end()


@contextlib.asynccontextmanager
async def open_end_state(
    api: Api,
    built: BuiltEnvironment,
    snapshot: str,
    labels: Mapping[str, str],
    seconds: float,
    job_log: JobLog,
) -> AsyncIterator[Workspace]:
    """`open_workspace` for a copy of an end state, whose files are left as the agent left them."""
    begin = partial(start_end_state, api, snapshot, built.plan, labels)
    environment = await _start(begin, built.source, seconds, job_log)
    sandbox = environment.sandbox
    async with sandbox.ending_on_failure():
        await sandbox.check_record()
        workdir = built.source.config.workdir or await _dockerfiles_workdir(built.source)
        yield Workspace(environment, built.source, workdir)
    await sandbox.end()


@contextlib.asynccontextmanager
async def open_beside(
    agent: Workspace,
    built: BuiltEnvironment,
    labels: Mapping[str, str],
    seconds: float,
    job_log: JobLog,
    *,
    is_last_step: bool,
) -> AsyncIterator[Workspace]:
    """`open_workspace` for a verifier that is a member of the agent's group."""
    rules = built.source.config.network
    job_log.show("forking for the verifier")
    async with time_limit(seconds, "the verifier's fork, within build_timeout_sec"):
        environment = await start_beside(
            agent.environment, built.plan, labels, rules, is_last_step=is_last_step
        )
    async with environment.sandbox.ending_on_failure():
        verifier = await _prepared(environment, built.source, job_log)
        if not await has_template(environment):  # the group is a copy of an older end state
            job_log.warn("the verifier's image has changed: an end state gets only its new /tests")
            if built.source.has_tests:
                api = environment.sandbox.api
                async with open_workspace(api, built, labels, seconds, job_log) as present:
                    await _copy_tests(present, verifier)
        yield verifier
    if environment.sandbox is agent.environment.sandbox:
        await environment.sandbox.set_network(agent.source.config.network)
    else:
        await environment.sandbox.end()


async def _copy_tests(source: Workspace, target: Workspace) -> None:
    with TemporaryDirectory(prefix="aenv-tests-") as folder:
        await source.environment.download("/tests", Path(folder, "tests"), is_folder=True)
        await target.empty_folder("/tests", is_open=False)
        await target.environment.upload(Path(folder, "tests"), "/tests")


async def _prepared(
    environment: Environment, source: EnvironmentSource, job_log: JobLog
) -> Workspace:
    workspace = Workspace(environment, source, source.config.workdir)
    await _prepare(workspace, job_log)
    return workspace


async def _start(
    begin: Callable[[Mapping[str, object], OnFull], Awaitable[Environment]],
    source: EnvironmentSource,
    seconds: float,
    job_log: JobLog,
) -> Environment:
    """`begin` takes the network rules, and what to tell of a full server."""
    refusal = ""

    def note_refusal(error: Exception) -> None:
        nonlocal refusal
        refusal = f": no room for a sandbox: {error}"
        job_log.show("waiting for room")

    job_log.show("starting a sandbox")
    network = {**source.config.network, "allowPublicTraffic": False}
    try:
        async with asyncio.timeout(seconds):
            return await begin(network, note_refusal)
    except TimeoutError:
        raise TaskError(f"no start in {seconds:g} s (build_timeout_sec){refusal}") from None


async def _prepare(workspace: Workspace, job_log: JobLog) -> None:
    source = workspace.source
    await workspace.make_open_folders(*LOG_FOLDERS.values())
    if not source.image or source.has_tests:
        return
    if not source.has_build_file and source.folder.is_dir():
        # Beside a ready-made image, environment/ holds files for the working directory.
        await workspace.environment.upload(source.folder, await workspace.current_folder())
    elif not workspace.workdir and (named := await _dockerfiles_workdir(source)):
        if (usual := await workspace.current_folder()) != posixpath.normpath(named):
            job_log.warn(f"scripts run in the Dockerfile's {named}, but in Harbor in {usual}")
        workspace.workdir = named


async def _dockerfiles_workdir(source: EnvironmentSource) -> str | None:
    """The WORKDIR of a Dockerfile that is not built, since the task names a ready-made image."""
    if not source.image or not source.has_build_file or (source.folder / COMPOSE_FILE).exists():
        return None
    named = final_workdir(await asyncio.to_thread(instructions_of, source))
    return named if named and "$" not in named else None
