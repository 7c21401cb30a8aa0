"""`aenv image`. It works on the home directly, whether or not a server is running."""

from pathlib import Path

import click

from aenv_core.cli.home import config_option, host_of, make_folders, require_root, start_logging
from aenv_core.images.imported import ImportedImages, Record
from aenv_core.settings.sources import Sources


@click.group()
def image() -> None:
    """Manage the images that this home holds, so that builds need no registry."""


@image.command("import")
@click.argument("path", type=click.Path(path_type=Path, readable=False))
@click.option("--name", metavar="NAME", help="The image's name.  [default: from the archive]")
@config_option
def import_(path: Path, name: str | None, config: Path | None) -> None:
    """Import an OCI layout (a folder or a tar) or the output of `docker save`."""
    for record in _open("import", config, create=True).add(path, name):
        click.echo(f"Imported {record.name} ({_size(record)})")


@image.command("list")
@config_option
def list_(config: Path | None) -> None:
    """List the imported images."""
    rows = [("NAME", "LAYERS", "SIZE")] + [
        (record.name, str(len(record.layers)), _size(record))
        for record in _open("list", config).records()
    ]
    width = max(len(name) for name, _, _ in rows)
    for name, layers, size in rows:
        click.echo(f"{name:{width}}  {layers:>6}  {size:>11}")


@image.command()
@click.argument("name")
@config_option
def remove(name: str, config: Path | None) -> None:
    """Remove an imported image. Templates that were built from it stay."""
    _open("remove", config).remove(name)
    click.echo(f"Removed {name}")


def _open(command: str, config: Path | None, *, create: bool = False) -> ImportedImages:
    settings = Sources.read(config).settings()
    start_logging(settings)
    require_root(f"image {command}")
    host = host_of(settings)
    if create:
        make_folders(host)
    return ImportedImages(host.home, settings.images)


def _size(record: Record) -> str:
    return f"{sum(layer.size for layer in record.layers) / (1 << 20):.1f} MiB"
