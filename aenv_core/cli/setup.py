"""`aenv setup`."""

from pathlib import Path

import click

from aenv_core.cli.home import config_option, host_of, make_folders, require_root, start_logging
from aenv_core.node import setup_node
from aenv_core.plugins.selection import select_plugins
from aenv_core.settings.sources import Sources


@click.command()
@config_option
def setup(config: Path | None) -> None:
    """Get what the installed plugins need on this host. Safe to repeat."""
    sources = Sources.read(config)
    settings = sources.settings()
    start_logging(settings)
    selection = select_plugins(sources, settings)
    require_root("setup")
    host = host_of(settings)
    make_folders(host)
    setup_node(settings, host, click.echo)
    for offer in (*selection.vmms, *selection.besides_vmms):
        offer.setup(host, click.echo)
    click.echo(f"Set up {host.home}.")
