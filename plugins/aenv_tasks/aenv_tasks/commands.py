"""The commands of `aenv tasks`."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import click

from aenv_client import Client
from aenv_client.cli.cancelling import until_signalled
from aenv_client.cli.lists import bad_line, read_list
from aenv_client.environments.api import Api
from aenv_client.errors import UnauthenticatedError
from aenv_core.host.terminal import output_option
from aenv_core.interfaces.provider import ServerAccess
from aenv_core.model.errors import SetupError
from aenv_tasks.audit.auditing import Audit
from aenv_tasks.audit.findings import Findings
from aenv_tasks.audit.report import AuditReport, print_audits
from aenv_tasks.checking import check_task
from aenv_tasks.hacks import all_hacks
from aenv_tasks.jobs import BuiltTask
from aenv_tasks.miles import Miles
from aenv_tasks.progress import LONG_LIST, ProgressDisplay
from aenv_tasks.regrading import Regrade, regrade_task
from aenv_tasks.report import print_builds, print_checks, print_regrades, print_warnings
from aenv_tasks.results import TaskResult
from aenv_tasks.runner import Runner, Work
from aenv_tasks.task import find_tasks

_EXIT_ERROR = 1
_EXIT_FINDING = 3
_ANSWER_SECONDS = 15

_PARAMETERS = (
    click.argument(
        "folder", metavar="DIR", type=click.Path(exists=True, file_okay=False, path_type=Path)
    ),
    output_option,
    click.option(
        "--jobs",
        "-j",
        type=click.IntRange(min=1),
        default=4,
        show_default=True,
        help="How many builds and episodes run at once.",
    ),
    click.option("--rebuild", is_flag=True, help="Build again, and use no cached step."),
    click.option(
        "--logs",
        type=click.Path(file_okay=False, writable=True, path_type=Path),
        help="Save the output of builds, solutions and tests in this folder.",
    ),
)
_harbor_option = click.option(
    "--harbor/--no-harbor",
    default=True,
    show_default=True,
    help="Also build Harbor's own steps, for its next run, and say where they differ.",
)


def _shared_parameters(command: Callable[..., None]) -> Callable[..., None]:
    for add in reversed(_PARAMETERS):
        command = add(command)
    return command


@click.group()
def tasks() -> None:
    """Build, check and audit folders of Harbor-format tasks.

    The server is the one in E2B_API_URL and E2B_API_KEY, else the one that `aenv auth`
    saved, else this machine's.
    """


@tasks.command()
@_shared_parameters
@_harbor_option
@click.option(
    "--miles",
    metavar="CHECKOUT",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Build instead the templates that this checkout of Miles looks up. It runs its code.",
)
@click.option(
    "--miles-python",
    metavar="PYTHON",
    help="The Python that has Miles' e2b and tbench2_env.  [default: python3]",
)
@click.option(
    "--list",
    "listed",
    type=click.File("rb"),
    metavar="FILE",
    help="Build only the task on each line, named by its path in DIR. - is standard input.",
)
def build(output: str, miles: Path | None, miles_python: str | None, **options: Any) -> None:
    """Build the template of every task in DIR."""
    if miles_python and not miles:
        raise click.UsageError("--miles-python needs --miles")
    trainer = Miles(miles, miles_python or "python3") if miles else None
    results = _run(**options, work=None, miles=trainer)
    print_builds(results, output)
    if failed := sum(bool(result.error) for result in results):
        if len(results) > LONG_LIST:
            again = "The same command builds only those again."
            click.echo(f"{failed} of {len(results)} tasks failed. {again}", err=True)
        sys.exit(_EXIT_ERROR)


@tasks.command()
@_shared_parameters
@_harbor_option
@click.option("--keep", is_flag=True, help="Keep each episode's end state, for `regrade`.")
def check(output: str, keep: bool, **options: Any) -> None:
    """Score every task in DIR twice: solved, and untouched.

    Records what each verifier downloads, for later episodes to replay.
    Exits with 1 if a task is broken, or else with 3 if one does not score 1 and 0.
    """
    results = _run(
        **options, work=lambda built: check_task(built, built.task.short_name if keep else None)
    )
    print_checks(results, output, with_end_states=keep)
    if any(result.error for result in results):
        sys.exit(_EXIT_ERROR)
    if not all(result.has_right_rewards for result in results):
        sys.exit(_EXIT_FINDING)


@tasks.command()
@_shared_parameters
@click.argument("snapshots", metavar="[SNAPSHOT]...", nargs=-1)
@click.option(
    "--times",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="How often each end state is graded.",
)
def regrade(output: str, snapshots: tuple[str, ...], times: int, **options: Any) -> None:
    """Run the present verifier of every task in DIR on its kept end states.

    By default these are all that `check --keep` and Harbor's provider have kept of the task.
    Exits with 1 on an error, or else with 3 if the rewards of one end state differ.
    """
    if snapshots and len(find_tasks(options["folder"])) > 1:
        raise click.UsageError("with a SNAPSHOT, DIR must hold only one task")
    regrades: dict[str, list[Regrade]] = {}

    async def work(built: BuiltTask) -> None:
        regrades[built.task.name] = await regrade_task(built, snapshots, times)

    rows = [
        (result.task, each)
        for result in _run(**options, work=work)
        for each in regrades.get(result.task, [Regrade("", errors=result.errors)])
    ]
    if not rows:
        raise click.ClickException(
            "no end state is kept: run `aenv tasks check --keep`, "
            "or Harbor with `--ek keep_end_states=true`"
        )
    print_regrades(rows, output)
    if any(each.error for _, each in rows):
        sys.exit(_EXIT_ERROR)
    if any(each.is_flaky for _, each in rows):
        sys.exit(_EXIT_FINDING)


@tasks.command()
@_shared_parameters
@click.option(
    "--hack",
    "hack_names",
    multiple=True,
    type=click.Choice([each.name for each in all_hacks()]),
    metavar="NAME",
    help="Try only this hack of the catalogue. Can be repeated.",
)
@click.option(
    "--times",
    type=click.IntRange(min=1),
    default=4,
    show_default=True,
    help="How often the solved and the untouched end state are graded again.",
)
@click.option("--strict", is_flag=True, help="Exit with 3 for a warning too.")
def audit(
    output: str, hack_names: tuple[str, ...], times: int, strict: bool, **options: Any
) -> None:
    """Find out whether the tasks in DIR are fit for training.

    Tries the catalogue's hacks, searches the image for the answer, measures whether the verifier
    is flaky, and says how near the solution comes to its limits.
    Exits with 1 on an error, or else with 3 if a check has failed.
    """
    hacks = [each for each in all_hacks() if not hack_names or each.name in hack_names]
    findings: dict[str, Findings] = {}

    async def work(built: BuiltTask) -> None:
        findings[built.task.name] = await Audit(built, hacks, times).run()

    reports = [
        AuditReport(result, findings.get(result.task, Findings()))
        for result in _run(**options, work=work)
    ]
    print_audits(reports, output)
    statuses = {each.status for each in reports}
    if "error" in statuses:
        sys.exit(_EXIT_ERROR)
    if "failed" in statuses or (strict and "warning" in statuses):
        sys.exit(_EXIT_FINDING)


def _run(
    folder: Path,
    jobs: int,
    rebuild: bool,
    logs: Path | None,
    *,
    work: Work | None,
    harbor: bool = False,
    miles: Miles | None = None,
    listed: BinaryIO | None = None,
) -> list[TaskResult]:
    found = find_tasks(folder)
    if not found:
        raise click.ClickException(f"{folder} holds no task: no task.toml is in or under it")
    if listed:
        found = _only_listed(found, folder, listed)
    server = click.get_current_context().obj()
    _require_server(server)
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    recipes = miles.recipes(found, server) if miles else None
    progress = ProgressDisplay(len(found))

    async def run_all() -> list[TaskResult]:
        async with Api(server.url, server.key) as api:
            runner = Runner(api, progress, jobs, rebuild, harbor, logs)
            return await (runner.build_named(recipes) if recipes else runner.run(found, work))

    with progress.shown():
        results = asyncio.run(until_signalled(run_all()))
    print_warnings(results)
    return results


def _only_listed(found: dict[str, Path], folder: Path, listed: BinaryIO) -> dict[str, Path]:
    chosen, by_place = {}, {path.resolve(): name for name, path in found.items()}
    for line, number in read_list(listed).items():
        path = Path(line.replace("\\", "/"))
        name = path.as_posix()
        if path.is_absolute():
            name = by_place.get(Path(os.path.realpath(path)), name)
        if name not in found:
            raise bad_line(listed, number, line, f"is no task in {folder}")
        chosen[name] = found[name]
    return chosen


def _require_server(server: ServerAccess) -> None:
    """Fail at once, since later calls wait for minutes if the server is away."""
    try:
        with Client(server.url, server.key, timeout=_ANSWER_SECONDS) as client:
            client.events(limit=1)
    except UnauthenticatedError as error:
        raise SetupError(
            f"{server.url} refused the key in {server.source}: set E2B_API_KEY to its key"
        ) from error
