"""The `client` entry point. A command's module is imported only when the command is run."""

from collections.abc import Sequence
from importlib import import_module

import click

from aenv_core.hookspecs import hookimpl
from aenv_core.interfaces.provider import CliCommand


@hookimpl
def aenv_commands() -> Sequence[CliCommand]:
    return [
        _command("builds:build", "Make a template from a Dockerfile."),
        _command("builds:pull", "Make a template of an OCI image, or of each in a list."),
        _command("compose:compose", "Run Compose files as groups of sandboxes."),
        _command("diff:diff", "List the files that a sandbox has changed."),
        _command("download:download", "Copy a file or a folder out of a sandbox."),
        _command("execute:exec_", "Run a command in a sandbox."),
        _command("keys:key", "Make, limit and revoke API keys."),
        _command("logs:logs", "Show what has happened in a sandbox."),
        _command("nodes:node", "List, cordon and drain nodes."),
        _command("recordings:recording", "List, export and import recordings of downloads."),
        _command("records:events", "Follow sandboxes' changes of state."),
        _command("records:record", "Tell why sandboxes ended."),
        _command("sandboxes:delete", "Kill sandboxes.", "rm"),
        _command("sandboxes:fork", "Start copies of a sandbox."),
        _command("sandboxes:list_", "List the sandboxes.", "ls"),
        _command("sandboxes:pause", "Pause a sandbox."),
        _command("sandboxes:resume", "Resume a paused sandbox."),
        _command("sandboxes:rollback", "Put a sandbox back to a snapshot."),
        _command("sandboxes:timeout", "Set when a sandbox expires."),
        _command("snapshots:snapshot", "Take, list and delete snapshots.", "snap"),
        _command("start:connect", "Open a shell in a sandbox.", "cn"),
        _command("start:start", "Start a sandbox, and open a shell in it."),
        _command("templates:template", "Add, list, watch and delete templates.", "templates"),
        _command("upload:upload", "Copy a file or a folder into a sandbox."),
        _command("volumes:volume", "Make, list and delete volumes."),
    ]


def _command(place: str, summary: str, *aliases: str) -> CliCommand:
    module, _, function = place.partition(":")

    def load() -> click.Command:
        command: click.Command = getattr(import_module(f"aenv_client.cli.{module}"), function)
        return command

    return CliCommand(function.rstrip("_"), summary, load, aliases)
