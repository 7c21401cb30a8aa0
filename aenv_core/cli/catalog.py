"""`aenv catalog`."""

import asyncio
from pathlib import Path

import click

from aenv_core.catalog.sqlite import CATALOG_FILE
from aenv_core.cli.home import config_option, make_folders, prepare_as_root
from aenv_core.cluster.catalogs import open_cluster_catalog
from aenv_core.host.terminal import Failure
from aenv_core.node import NODE
from aenv_core.server.lock import lock_home
from aenv_core.snapshots.rebuild import RebuildReport, rebuild_catalog, rebuild_shared_catalog


@click.group()
def catalog() -> None:
    """Manage the catalog of templates, snapshots and paused sandboxes."""


@catalog.command()
@click.option("--prune", is_flag=True, help="Have the server delete the blobs that nothing uses.")
@config_option
def rebuild(prune: bool, config: Path | None) -> None:
    """Restore a lost catalog from the snapshot store. The home must have none.

    With cluster.catalog_url, it fills that database, which must be empty.
    """
    settings, selection, host = prepare_as_root("catalog rebuild", config)
    make_folders(host)

    async def work() -> RebuildReport:
        async with selection.store.open(host) as store:
            if not settings.cluster.catalog_url:
                return await rebuild_catalog(host.home / CATALOG_FILE, store, NODE, prune=prune)
            async with open_cluster_catalog(settings.cluster) as shared:
                return await rebuild_shared_catalog(shared, store, prune=prune)

    with lock_home(host.home, "catalog rebuild"):
        outcome = asyncio.run(work())
    _report(outcome, prune)


def _report(outcome: RebuildReport, prune: bool) -> None:
    builds = [each.build for each in outcome.restored if each.build]
    templates = len({build.template.id for build in builds if not build.sandbox_id})
    snapshots = sum(bool(build.sandbox_id) for build in builds)
    paused = sum(bool(each.sandbox) for each in outcome.restored)
    click.echo(
        f"Restored templates: {templates}, snapshots: {snapshots}, paused sandboxes: {paused}"
    )
    if volumes := sum(bool(each.volume) for each in outcome.restored):
        click.echo(f"Restored volumes: {volumes}")
    for template_id, name in outcome.renamed.items():
        click.echo(f"An older {name!r} now goes by its id, {template_id}")
    if outcome.unused_blobs:
        fate = "The server will delete them" if prune else "They stay, since --prune was not given"
        click.echo(f"Blobs that nothing uses: {outcome.unused_blobs}. {fate}")
    for key, cause in outcome.skipped.items():
        click.echo(f"Skipped {key!r}: {cause}", err=True)
    if outcome.skipped:
        raise Failure("the catalog is rebuilt, but without the skipped manifests")
