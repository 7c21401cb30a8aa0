"""The entry point. Every `aenv` command imports it, so it imports nothing slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from aenv_core.hookspecs import hookimpl
from aenv_core.interfaces.provider import CliCommand

if TYPE_CHECKING:
    import click


@hookimpl
def aenv_commands() -> Sequence[CliCommand]:
    return [CliCommand("tasks", "Build and check folders of Harbor-format tasks.", _load)]


def _load() -> click.Command:
    from aenv_tasks.commands import tasks

    return tasks
