"""What the commands that work on a home share."""

import hashlib
import os
from pathlib import Path

import click

from aenv_core.durable import make_folder
from aenv_core.guest.binary import agent_path
from aenv_core.importing import importing
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.operations.logs import start_logging
from aenv_core.plugins.selection import PluginSelection, select_plugins
from aenv_core.settings.schema import Settings
from aenv_core.settings.sources import Sources

config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The settings file.  [default: $AENV_CONFIG_PATH, or /etc/aenv/config.toml]",
)
listen_option = click.option(
    "--listen", metavar="HOST:PORT", help="Where to serve.  [default: 127.0.0.1:8000]"
)


def read_settings(config: Path | None, **options: str | None) -> tuple[Sources, Settings]:
    """Read and check the settings, and start the log as they say."""
    sources = Sources.read(config, **options)
    settings = sources.settings()
    start_logging(settings)
    return sources, settings


def host_of(settings: Settings) -> Host:
    # Resolved, so that every spelling of a home finds the same cgroups, links and tables.
    home = Path(os.path.realpath(settings.home_path))
    instance = hashlib.sha256(os.fsencode(home)).hexdigest()[:8]
    return Host(home, Path(os.path.realpath(settings.cache_path)), instance, agent_path())


def make_folders(host: Host) -> None:
    # A home that the operator made may be open to all, and it will hold tokens and users' files.
    os.umask(0o077)
    for setting, path, mode in (("home_path", host.home, 0o700), ("cache_path", host.cache, 0o755)):
        try:
            make_folder(path, mode)
        except OSError as error:
            raise SetupError(
                f"cannot make the folder {path}: {error.strerror}; set {setting} to another"
            ) from error


def require_root(command: str) -> None:
    if os.geteuid() != 0:
        raise SetupError(f"`aenv {command}` needs root; run it with sudo")


def prepare_as_root(
    command: str, config: Path | None, **options: str | None
) -> tuple[Settings, PluginSelection, Host]:
    """Reports mistakes in the settings or the plugins first, and only then a lack of root."""
    sources, settings = read_settings(config, **options)
    with importing():
        selection = select_plugins(sources, settings)
    require_root(command)
    return settings, selection, host_of(settings)
