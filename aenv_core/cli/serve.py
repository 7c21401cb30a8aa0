"""`aenv serve`."""

from contextlib import closing
from pathlib import Path

import click

from aenv_core.cli.home import config_option, listen_option, make_folders, prepare_as_root
from aenv_core.importing import importing
from aenv_core.restarts.earlier_workers import free_address
from aenv_core.restarts.keeper import SocketKeeper
from aenv_core.server.listener import client_url, listen_on, listens_on
from aenv_core.server.lock import lock_home
from aenv_core.server.tls import node_context


@click.command()
@listen_option
@config_option
def serve(listen: str | None, config: Path | None) -> None:
    """Run the server, alone or as a cluster's node. By default, sandboxes outlive it."""
    settings, selection, host = prepare_as_root("serve", config, listen=listen)
    make_folders(host)
    with lock_home(host.home, "serve") as lock, closing(SocketKeeper(host)) as keeper:
        kept = keeper.take_over()
        if kept.listener and not listens_on(kept.listener, settings.listen):
            keeper.stop()  # the new address may overlap the old
            kept.listener.close()
            kept.listener = None
        if not kept.listener:
            free_address(host)
        with kept.listener or listen_on(settings.listen) as listener:
            tls = node_context(settings, host.home)
            address, port = listener.getsockname()[:2]
            lock.announce(client_url(address, port, settings.tls))
            # Imported late, so that every mistake above is reported at once.
            with importing():
                from aenv_core.server.service import run_service

            run_service(settings, host, selection, listener, keeper, kept, tls)
