"""`aenv setup`."""

from pathlib import Path

import click

from aenv_core.cli.home import config_option, make_folders, prepare_as_root
from aenv_core.model.errors import SetupError
from aenv_core.node_admin import setup_node


@click.command()
@config_option
def setup(config: Path | None) -> None:
    """Get what the installed plugins need on this host. Safe to repeat."""
    settings, selection, host = prepare_as_root("setup", config)
    make_folders(host)
    setup_node(settings, host, click.echo)
    failures = []
    for offer in (*selection.vmms, *selection.besides_vmms):
        try:
            offer.setup(host, click.echo)
        except SetupError as error:  # the other plugins may be all that this host needs
            failures.append(error)
    for other in failures[1:]:
        click.echo(f"Error: {other}", err=True)
    if failures:
        raise failures[0]
    click.echo(f"Set up {host.home}.")
