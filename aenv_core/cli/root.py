"""The top of the command tree. A subcommand is imported only when it is run."""

from __future__ import annotations

import errno
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from aenv_core.interfaces.provider import CliCommand, ServerAccess
from aenv_core.model.errors import AenvError, SetupError

if TYPE_CHECKING:
    from pathlib import Path

    from click.shell_completion import CompletionItem

    from aenv_core.interfaces.images import ImageTools

_INTERRUPTED = 130


def _built_in(name: str, summary: str, module: str = "", *, linux: bool = False) -> CliCommand:
    def load() -> click.Command:
        if linux and sys.platform != "linux":
            raise SetupError(f"`aenv {name}` needs Linux; run it on the server's host")
        command: click.Command = getattr(import_module(f"aenv_core.cli.{module or name}"), name)
        return command

    return CliCommand(name, summary, load)


_BUILT_INS = {
    command.name: command
    for command in (
        _built_in("auth", "Save a server's URL and API key."),
        _built_in("authority", "Print the server's own certificate authority.", linux=True),
        _built_in("catalog", "Rebuild a lost catalog from the snapshot store.", linux=True),
        _built_in("completion", "Print a shell's completion script."),
        _built_in("config", "Show the settings, and where each came from."),
        _built_in("doctor", "Say what this host can do, and how to mend the rest.", linux=True),
        _built_in("env", "Print the exports that point the E2B SDK at the server.", "auth"),
        _built_in("gateway", "Serve the API of a cluster.", linux=True),
        _built_in("image", "Manage this home's images.", "images", linux=True),
        _built_in("plugins", "List the installed plugins."),
        _built_in("serve", "Run the server.", linux=True),
        _built_in("setup", "Get what the installed plugins need on this host.", linux=True),
        _built_in("teardown", "Stop this home's sandboxes. Stored data stays.", linux=True),
    )
}


class _Root(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run as the program. Collecting garbage during imports or at the exit only costs time."""
        gc.disable()
        try:
            return self.main(*args, windows_expand_args=False, **kwargs)
        finally:
            gc.freeze()

    @cached_property
    def _plugin_commands(self) -> tuple[dict[str, CliCommand], list[str]]:
        """The plugins' commands by name and by alias, and the faults that kept others out."""
        from aenv_core.plugins.registry import PluginRegistry

        registry = PluginRegistry()
        commands: dict[str, CliCommand] = {}
        owners: dict[str, str | None] = dict.fromkeys(_BUILT_INS)
        faults = []
        # Called only for messages, since parsing a distribution's metadata is slow.
        package_of = registry.installed.package
        for plugin in registry.installed.names:
            try:
                offered = registry.commands(plugin)
            except SetupError as fault:
                faults.append(str(fault))
                continue
            for command in offered:
                load = partial(_load_from_plugin, command, partial(package_of, plugin))
                for name in (command.name, *command.aliases):
                    if name not in owners:
                        owners[name] = plugin
                        commands[name] = replace(command, load=load)
                        continue
                    commands.pop(name, None)
                    first = package_of(owner) if (owner := owners[name]) else "aenv-core"
                    faults.append(
                        f"the command {name!r} is offered by {first} and {package_of(plugin)}; "
                        f"uninstall {package_of(plugin)}"
                    )
        return commands, faults

    def _listed(self) -> list[CliCommand]:
        every = _BUILT_INS | self._plugin_commands[0]
        return [every[name] for name in sorted(every) if every[name].name == name]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [command.name for command in self._listed()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _BUILT_INS:
            return _BUILT_INS[cmd_name].load()
        commands, faults = self._plugin_commands
        if cmd_name in commands:
            return commands[cmd_name].load()
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        if faults:
            causes = "; or because ".join(faults)
            raise SetupError(f"there is no command {cmd_name!r}, perhaps because {causes}")
        from difflib import get_close_matches

        close = get_close_matches(cmd_name, self.list_commands(ctx), n=1)
        hint = f" Is {close[0]!r} meant?" if close else ""
        if "start" not in commands:
            hint += " For the client commands, such as `start` and `exec`, install aenv-client."
        raise click.UsageError(f"No such command {cmd_name!r}.{hint}", ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for fault in self._plugin_commands[1]:
            click.echo(f"Warning: {fault}", err=True)
        with formatter.section("Commands"):
            formatter.write_dl(
                [(", ".join([each.name, *each.aliases]), each.summary) for each in self._listed()]
            )

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """click's own version of this method would import every command."""
        from click.shell_completion import CompletionItem

        commands = [
            CompletionItem(command.name, help=command.summary)
            for command in self._listed()
            if command.name.startswith(incomplete)
        ]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _errors_in_one_line(ctx):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _errors_in_one_line(ctx):
            return super().invoke(ctx)


@contextmanager
def _errors_in_one_line(context: click.Context) -> Iterator[None]:
    try:
        yield
    except (click.exceptions.Exit, click.exceptions.NoArgsIsHelpError, click.Abort):
        raise
    except KeyboardInterrupt:
        context.exit(_INTERRUPTED)
    except Exception as error:
        if isinstance(error, OSError) and error.errno == errno.EPIPE:
            raise  # click ends quietly on a broken pipe.
        # A server's crash always gets a traceback, since it may not be repeatable.
        is_crash = not isinstance(error, AenvError | OSError | click.ClickException)
        if (is_crash and context.invoked_subcommand == "serve") or _is_debugging():
            import traceback

            traceback.print_exc()
        raise _failure(error, context) from error


def _is_debugging() -> bool:
    logging = sys.modules.get("logging")
    by_settings = logging is not None and logging.root.level == logging.DEBUG
    return by_settings or os.environ.get("AENV_LOG_LEVEL") == "debug"


def _failure(error: Exception, context: click.Context) -> click.ClickException:
    from aenv_core.host.terminal import Failure

    match error:
        case click.UsageError():
            message = error.format_message()
            stop = "" if message.endswith((".", "?", "?)")) else "."
            command = (error.ctx or context).command_path
            return Failure(f"{message}{stop} See `{command} --help`.", error.exit_code)
        case click.ClickException():
            return Failure(error.format_message(), error.exit_code)
        case OSError() if error.filename is not None:
            return Failure(f"{error.filename2 or error.filename}: {error.strerror}")
        case AenvError() | OSError():
            return Failure(str(error))
    return Failure(f"{type(error).__name__}: {error}; set AENV_LOG_LEVEL=debug to see where")


def _load_from_plugin(command: CliCommand, package: partial[str]) -> click.Command:
    try:
        return command.load()
    except ImportError as error:
        raise SetupError(
            f"the command {command.name!r} cannot be imported ({error}); reinstall {package()}"
        ) from error


class _Services:
    """The `Services` that a plugin's command finds in click's `context.obj`."""

    def __call__(self) -> ServerAccess:
        from aenv_core.cli.access import find_server

        return find_server()

    def images(self, config: Path | None) -> ImageTools:
        from aenv_core.cli.images import open_tools

        return open_tools(config)


@click.group(
    cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "obj": _Services()}
)
@click.version_option(None, "--version", "-V", package_name="aenv-core", prog_name="aenv")
def main() -> None:
    """Sandboxes for training and evaluating agents."""
    gc.freeze()  # The subcommand has been imported.
    gc.enable()
