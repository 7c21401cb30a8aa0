"""`aenv overlaybd`."""

from pathlib import Path

import click

from aenv_core.host.terminal import one_line
from aenv_core.interfaces.provider import Services
from aenv_overlaybd.convert import convert
from aenv_overlaybd.formats.zfile import Algorithm


@click.group()
def overlaybd() -> None:
    """Make images that load on demand."""


@overlaybd.command("convert")
@click.argument("source")
@click.argument("target", required=False)
@click.option(
    "--compression",
    type=click.Choice([algorithm.name.lower() for algorithm in Algorithm]),
    default="lz4",
    show_default=True,
    help="zstd is smaller, and lz4 is quicker to decode.",
)
@click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The settings file.  [default: $AENV_CONFIG_PATH, or /etc/aenv/config.toml]",
)
@click.pass_obj
def convert_(
    services: Services, source: str, target: str | None, compression: str, config: Path | None
) -> None:
    """Convert the image SOURCE to overlaybd, push it as TARGET, and print its name.

    Without TARGET it is pushed as a referrer of SOURCE, which builds then find by SOURCE's name.
    """
    algorithm = Algorithm[compression.upper()]
    click.echo(convert(services.images(config), source, target, algorithm, _say))


def _say(line: str) -> None:
    click.echo(one_line(line), err=True)
