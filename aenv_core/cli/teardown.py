"""`aenv teardown`."""

import sys
from contextlib import nullcontext
from pathlib import Path

import click

from aenv_core.cli.home import config_option, prepare_as_root
from aenv_core.model.errors import SetupError
from aenv_core.node_admin import teardown_node
from aenv_core.server.lock import lock_home


@click.command()
@click.option("--yes", is_flag=True, help="Do not ask first.")
@config_option
def teardown(yes: bool, config: Path | None) -> None:
    """Stop this home's sandboxes, and remove its mounts, devices and rules. Stored data stays."""
    settings, selection, host = prepare_as_root("teardown", config)
    # A home that was deleted by hand can still have sandboxes and rules.
    with lock_home(host.home, "teardown") if host.home.is_dir() else nullcontext():
        if not yes:
            if not (sys.stdin and sys.stdin.isatty()):
                raise SetupError(f"this would stop every sandbox of {host.home}; add --yes")
            click.confirm(f"Stop every sandbox of {host.home}?", abort=True)
        # Block storage goes first, since a guest that waits for a block cannot be killed.
        rest = [offer for offer in selection.besides_vmms if offer is not selection.block_storage]
        selection.block_storage.teardown(host)
        # A failure ends the teardown, because each step removes what the step before was using.
        for offer in (*selection.vmms, *reversed(rest)):
            offer.teardown(host)
        teardown_node(settings, host)
    click.echo(f"Tore down {host.home}. Its stored data stays.")
