"""`aenv authority`."""

from pathlib import Path

import click

from aenv_core.cli.home import config_option
from aenv_core.model.errors import SetupError
from aenv_core.server.authority import cluster_authority
from aenv_core.server.lock import AUTHORITY_FILE
from aenv_core.settings.sources import Sources


@click.command()
@config_option
def authority(config: Path | None) -> None:
    """Print the certificate of the authority that `tls.names` made. It is no secret.

    On another machine, give the file to `aenv auth --authority`.
    """
    settings = Sources.read(config).settings()
    if settings.tls.names and settings.cluster.catalog_url:
        click.echo(cluster_authority(settings).certificate(), nl=False)
        return
    path = settings.home_path / AUTHORITY_FILE
    try:
        click.echo(path.read_bytes(), nl=False)
    except FileNotFoundError as error:
        raise SetupError(
            f"{settings.home_path} has no authority; set tls.names, and start `aenv serve`"
        ) from error
    except PermissionError as error:
        raise SetupError(f"only root can read {path}; use sudo") from error
