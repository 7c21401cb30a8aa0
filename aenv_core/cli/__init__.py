"""The `aenv` command. It also runs on clients, so nothing here imports what needs Linux."""

from aenv_core.cli.root import main

__all__ = ["main"]
