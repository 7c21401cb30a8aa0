"""`aenv gateway`."""

from pathlib import Path

import click

from aenv_core.cli.home import config_option, host_of, listen_option, read_settings
from aenv_core.importing import importing
from aenv_core.model.errors import SetupError
from aenv_core.plugins.selection import select_for_gateway
from aenv_core.server.listener import listen_on


@click.command()
@listen_option
@config_option
def gateway(listen: str | None, config: Path | None) -> None:
    """Serve a cluster's API. It keeps no state and needs no root, and any number can run."""
    sources, settings = read_settings(config, listen=listen)
    if not settings.cluster.catalog_url:
        raise SetupError("a gateway needs a cluster; set cluster.catalog_url and cluster.secret")
    if not settings.api_key:
        raise SetupError(
            "a gateway has no home to keep a key in; set api_key, the same on all, "
            "to e2b_ and the output of `openssl rand -hex 20`"
        )
    with importing():
        selection = select_for_gateway(sources, settings)
    with listen_on(settings.listen) as listener:
        # Imported late, so that every mistake above is reported at once.
        with importing():
            from aenv_core.server.gateway import run_gateway

        run_gateway(settings, host_of(settings), selection, listener)
