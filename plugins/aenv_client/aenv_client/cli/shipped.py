"""`aenv template add`."""

from pathlib import Path
from typing import Any

import click

from aenv_client.cli.builds import build
from aenv_client.cli.options import assignments, cpu_option, memory_option

_FOLDER = Path(__file__).parents[1] / "shipped"
_PORTS = {"code-interpreter-v1": 49999}
"""Each template that ships with aenv, and the port that it opens once it is ready."""


@click.command()
@click.argument("template", type=click.Choice(list(_PORTS)))
@click.option("--name", help="Another name for the template, or NAME:TAG.")
@click.option("--build-arg", multiple=True, metavar="NAME=VALUE", callback=assignments)
@cpu_option
@memory_option
@click.option("--no-cache", is_flag=True, help="Use no cached step.")
@click.option("--detach", "-d", is_flag=True, help="Start the build, and do not wait.")
@click.pass_context
def add(context: click.Context, /, template: str, name: str | None, **options: Any) -> None:
    """Build a template that ships with aenv."""
    name = template if name is None else name
    context.invoke(
        build, dockerfile=_FOLDER / template, name=name, probe=_PORTS[template], **options
    )
