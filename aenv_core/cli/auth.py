"""`aenv auth` and `aenv env`."""

import os
import shlex
import sys

import click

from aenv_core.cli.access import KEY_VARIABLE, URL_VARIABLE, find_server
from aenv_core.cli.credentials import checked_key, checked_url, save_credentials

_DEFAULT_URL = "http://localhost:8000"


@click.command()
@click.option("--url", help="The server. It is asked for otherwise.")
def auth(url: str | None) -> None:
    """Save a server's URL and API key.

    Without a terminal they are read from standard input, a line each.
    """
    if url is None:
        url = _ask(f"AENV server URL [{_DEFAULT_URL}]") or _DEFAULT_URL
    url = checked_url(url, "the URL")
    save_credentials(url, checked_key(_ask("API key", secret=True), "the API key"))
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
    variables = {URL_VARIABLE: server.url, "E2B_SANDBOX_URL": server.url, KEY_VARIABLE: server.key}
    for name, value in variables.items():
        if shell == "fish":
            escaped = value.replace("\\", "\\\\").replace("'", "\\'")
            click.echo(f"set -gx {name} '{escaped}'")
        else:
            click.echo(f"export {name}={shlex.quote(value)}")
