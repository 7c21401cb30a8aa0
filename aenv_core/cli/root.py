"""The top of the command tree. A subcommand is imported only when it is run."""

import errno
import logging
import sys
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any

import click

from aenv_core.interfaces.provider import CliCommand
from aenv_core.model.errors import AenvError, SetupError

logger = logging.getLogger(__name__)


def _built_in(name: str, summary: str, module: str, *, linux: bool = True) -> CliCommand:
    def load() -> click.Command:
        if linux and sys.platform != "linux":
            raise SetupError(f"`aenv {name}` needs Linux; run it on the server's host")
        command: click.Command = resolve_name(f"aenv_core.cli.{module}:{name}")
        return command

    return CliCommand(name, summary, load)


_BUILT_INS = {
    command.name: command
    for command in (
        _built_in("doctor", "Say what this host can do, and how to mend the rest.", "doctor"),
        _built_in("image", "Manage this home's images.", "images"),
        _built_in("serve", "Run the server.", "serve"),
        _built_in("setup", "Get what the installed plugins need on this host.", "setup"),
        _built_in("teardown", "Stop this home's sandboxes. Stored data stays.", "teardown"),
    )
}


class _Root(click.Group):
    @cached_property
    def _added(self) -> tuple[dict[str, CliCommand], list[str]]:
        """The plugins' commands, and the faults that kept others out."""
        from aenv_core.plugins.registry import Registry

        registry = Registry()
        commands: dict[str, CliCommand] = {}
        owners = dict.fromkeys(_BUILT_INS, "aenv-core")
        faults = []
        for plugin in registry.installed.names:
            package = registry.installed.package(plugin)
            try:
                offered = registry.commands(plugin)
            except SetupError as fault:
                faults.append(str(fault))
                continue
            for command in offered:
                if owner := owners.get(command.name):
                    commands.pop(command.name, None)
                    faults.append(
                        f"the command {command.name!r} is offered by {owner} and {package}; "
                        f"uninstall {package}"
                    )
                    continue
                owners[command.name] = package
                load = partial(_load_added, command, package)
                commands[command.name] = CliCommand(command.name, command.summary, load)
        return commands, faults

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_BUILT_INS | self._added[0])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _BUILT_INS:
            return _BUILT_INS[cmd_name].load()
        commands, faults = self._added
        if cmd_name in commands:
            return commands[cmd_name].load()
        if faults:
            causes = "; or because ".join(faults)
            raise SetupError(f"there is no command {cmd_name!r}, perhaps because {causes}")
        return None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        commands, faults = self._added
        for fault in faults:
            click.echo(f"Warning: {fault}", err=True)
        every = _BUILT_INS | commands
        with formatter.section("Commands"):
            formatter.write_dl([(name, every[name].summary) for name in sorted(every)])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (AenvError, OSError) as error:
            if isinstance(error, OSError) and error.errno == errno.EPIPE:
                raise  # click ends quietly on it.
            logger.debug("The command failed", exc_info=True)
            raise click.ClickException(" ".join(str(error).splitlines())) from error


def _load_added(command: CliCommand, package: str) -> click.Command:
    try:
        return command.load()
    except ImportError as error:
        raise SetupError(
            f"the command {command.name!r} cannot be imported ({error}); reinstall {package}"
        ) from error


def _local_server() -> tuple[str, str]:
    from aenv_core.cli.home import local_server

    return local_server()


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="aenv-core", prog_name="aenv")
@click.pass_context
def main(context: click.Context) -> None:
    """Sandboxes for training and evaluating agents."""
    context.obj = _local_server
