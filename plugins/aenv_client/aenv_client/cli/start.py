"""`aenv start` and `aenv connect`."""

import click

from aenv_client.cli.api import Api, sandbox_path
from aenv_client.cli.envd import Envd
from aenv_client.cli.lookup import complete_template, find_sandbox, sandbox_argument, with_template
from aenv_client.cli.options import POSITIVE, memory_option, user_option
from aenv_client.cli.progress import progress_bar
from aenv_client.cli.volumes import mounts_option
from aenv_client.wire import Json

_DEFAULT_TIMEOUT = 300


def _cpus(_context: click.Context, _option: click.Parameter, given: float | None) -> float | None:
    if given is None:
        return None
    if not 0 < given < 2**31:  # click's own range lets `nan` pass
        raise click.BadParameter(f"{given:g} is no number of CPUs above 0")
    return given if given % 1 else int(given)  # an older server takes only whole numbers


@click.command()
@click.argument("target", shell_complete=complete_template)
@click.option("--cold", is_flag=True, help="TARGET is an OCI image.")
@click.option("--secure", is_flag=True, expose_value=False, help="Require a token, as always.")
@click.option(
    "--timeout",
    type=POSITIVE,
    default=_DEFAULT_TIMEOUT,
    metavar="SECS",
    help=f"The sandbox's lifetime from now.  [default: {_DEFAULT_TIMEOUT}]",
)
@click.option(
    "--cpu",
    "--cpu-count",
    "cpus",
    type=float,
    callback=_cpus,
    metavar="COUNT",
    help="CPU cores, or a fraction such as 0.5.",
)
@memory_option
@click.option(
    "--disk-size-mb", "--disk-mb", "disk", type=POSITIVE, metavar="MIB", help="With --cold."
)
@mounts_option
@user_option
@click.option("--detach", "-d", is_flag=True, help="Print the sandbox's id, and open no shell.")
def start(
    target: str,
    cold: bool,
    timeout: int,
    cpus: float | None,
    memory: int | None,
    disk: int | None,
    mounts: list[Json],
    user: str | None,
    detach: bool,
) -> None:
    """Start a sandbox of a template or snapshot, and open a shell in it."""
    if disk and not cold:
        raise click.UsageError("--disk-size-mb needs --cold.")
    if user and detach:
        raise click.UsageError("--user is for the shell, and --detach opens none.")
    api = Api.chosen()
    body: Json = {"timeout": timeout, "cpuCount": cpus, "memoryMB": memory}
    body["volumeMounts"] = mounts or None
    if cold:
        with progress_bar(f"Pulling {target}"):
            sandbox = api.post("/sandboxes-cold", body | {"image": target, "diskSizeMB": disk})
    else:
        sandbox = with_template(
            api, target, lambda name: api.post("/v2/sandboxes", body | {"templateID": name})
        )
    if detach:
        click.echo(sandbox["sandboxID"])
    else:
        click.echo(f"Started sandbox {sandbox['sandboxID']}")
        _attach(Envd(api, sandbox, user), timeout)


@click.command()
@sandbox_argument()
@user_option
def connect(sandbox: str, user: str | None) -> None:
    """Open a shell in a sandbox, resuming it if it is paused."""
    api = Api.chosen()
    path = f"{sandbox_path(find_sandbox(api, sandbox))}/connect"
    _attach(Envd(api, api.post(path), user), _DEFAULT_TIMEOUT)


def _attach(envd: Envd, timeout: int) -> None:
    from aenv_client.cli.shell import attach_shell

    raise click.exceptions.Exit(attach_shell(envd, timeout))
