"""`aenv auth` and `aenv env`."""

import os
import shlex
import sys
from pathlib import Path

import click

from aenv_core.cli.access import KEY_VARIABLE, URL_VARIABLE, find_server
from aenv_core.cli.credentials import (
    checked_authority,
    checked_key,
    checked_url,
    save_authority,
    save_credentials,
)
from aenv_core.cli.trust import trust_variables

_DEFAULT_URL = "http://localhost:8000"
# For each of these that is unset, the SDK calls E2B's cloud.
_URL_VARIABLES = (URL_VARIABLE, "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL")


@click.command()
@click.option("--url", help="The server. It is asked for otherwise.")
@click.option(
    "--authority",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="A certificate authority to trust for this server, such as `aenv authority` prints.",
)
def auth(url: str | None, authority: Path | None) -> None:
    """Save a server's URL and API key.

    Without a terminal they are read from standard input, a line each.
    """
    trusted = checked_authority(authority) if authority else None
    if url is None:
        url = _ask(f"AENV server URL [{_DEFAULT_URL}]") or _DEFAULT_URL
    url = checked_url(url, "the URL")
    if trusted and not url.lower().startswith("https:"):
        raise click.UsageError("--authority needs a URL that starts with https://")
    save_credentials(url, checked_key(_ask("API key", secret=True), "the API key"))
    if trusted:
        save_authority(url, trusted)
    click.echo("Credentials saved.")
    if overriding := [name for name in (URL_VARIABLE, KEY_VARIABLE) if os.environ.get(name)]:
        click.echo(f"Warning: unset {' and '.join(overriding)} for them to be used.", err=True)


def _ask(question: str, *, secret: bool = False) -> str:
    if not sys.stdin:
        raise click.UsageError("standard input is closed")
    if not sys.stdin.isatty():
        return sys.stdin.buffer.readline().decode("utf-8-sig", errors="replace").strip()
    answer: str = click.prompt(question, default="", show_default=False, hide_input=secret)
    return answer.strip()


@click.command()
@click.option("--shell", type=click.Choice(["sh", "fish"]), default="sh", show_default=True)
def env(shell: str) -> None:
    """Print the exports that point the E2B SDK at the server: eval "$(aenv env)"."""
    server = find_server()
    variables = dict.fromkeys(_URL_VARIABLES, server.url) | {KEY_VARIABLE: server.key}
    if server.authority:
        variables |= trust_variables(server.authority)
    for name, value in variables.items():
        if shell == "fish":
            escaped = value.replace("\\", "\\\\").replace("'", "\\'")
            click.echo(f"set -gx {name} '{escaped}'")
        else:
            click.echo(f"export {name}={shlex.quote(value)}")
