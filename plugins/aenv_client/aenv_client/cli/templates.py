"""`aenv template`."""

from contextlib import suppress
from datetime import datetime

import click

from aenv_client.cli.api import Api, segment
from aenv_client.cli.build_log import watch_build
from aenv_client.cli.lookup import complete_template, with_template
from aenv_client.cli.options import AliasedGroup, local_time
from aenv_client.cli.shipped import add
from aenv_client.errors import RefusedError
from aenv_core.host.terminal import output_option, print_rows
from aenv_core.model.errors import NotFoundError

_template_argument = click.argument(
    "reference", metavar="TEMPLATE", shell_complete=complete_template
)


@click.group(cls=AliasedGroup)
def template() -> None:
    """Add, list, watch and delete templates."""


template.add_command(add)


@template.command("list")
@output_option
def list_(output: str) -> None:
    """List the templates. Also `ls`."""
    print_rows(
        Api.chosen().pages("/v2/templates"),
        output,
        {
            "NAME": lambda row: row["names"],
            "TEMPLATE ID": lambda row: row["templateID"],
            "STATUS": lambda row: row["buildStatus"],
            "CPU": lambda row: row["cpuCount"],
            "MEM (MiB)": lambda row: row["memoryMB"],
            "DISK (MiB)": lambda row: row["diskSizeMB"],
            "UPDATED": lambda row: local_time(row["updatedAt"]),
        },
    )


@template.command()
@_template_argument
def watch(reference: str) -> None:
    """Show the log of a template's newest build, until it succeeds or fails."""
    api = Api.chosen()

    def follow(found: str) -> None:
        name, _, tag = found.partition(":")
        builds = api.pages(f"/templates/{segment(name)}/builds")
        # A build whose start was refused, or never came, waits for ever.
        started = [each for each in builds if each["status"] != "waiting"]
        # A build shows its tags only once it is ready, so any other may be the one that is meant.
        builds = [each for each in builds if each["buildID"] == tag] or [
            each for each in started if tag in ("", *each["tags"]) or each["status"] != "ready"
        ]
        if not builds:
            raise NotFoundError(f"template {found!r} has no build that has been started")
        newest = max(builds, key=lambda each: datetime.fromisoformat(each["createdAt"]))
        watch_build(api, name, newest["buildID"], found, None)

    with_template(api, reference, follow)


@template.command()
@_template_argument
def delete(reference: str) -> None:
    """Delete a template or a snapshot, or with NAME:TAG one tag. Also `rm`."""
    if reference.endswith(":"):  # As "$NAME:$TAG" gives with no TAG. The server would delete all.
        raise click.UsageError(f"The tag in {reference!r} is empty.")
    api = Api.chosen()

    def remove(found: str) -> None:
        if ":" not in found:
            # A template whose builds have all failed has no alias, but can be deleted.
            with suppress(RefusedError):
                found = api.get(f"/templates/aliases/{segment(found)}")["templateID"]
        api.delete(f"/templates/{segment(found)}")
        click.echo(f"Deleted template {found}")

    with_template(api, reference, remove)
