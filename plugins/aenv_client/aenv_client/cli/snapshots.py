"""`aenv snapshot`."""

import click

from aenv_client.cli.api import Api
from aenv_client.cli.lookup import find_sandbox, only_match, sandbox_argument, sandbox_completer
from aenv_client.cli.options import POSITIVE, AliasedGroup, label_option, local_time
from aenv_core.host.terminal import output_option, print_rows


@click.group(cls=AliasedGroup)
def snapshot() -> None:
    """Take, list and delete snapshots. They are started as templates."""


@snapshot.command()
@sandbox_argument()
@click.option("--name", help="NAME or NAME:TAG. A snapshot that has it is replaced.")
@label_option("Add this label to those of the sandbox.")
@click.option("--retention", type=POSITIVE, metavar="SECS", help="Delete it after this long.")
def create(sandbox: str, name: str | None, labels: dict[str, str], retention: int | None) -> None:
    """Take a snapshot of a sandbox, with its memory."""
    api = Api.chosen()
    found = find_sandbox(api, sandbox)
    taken = api.snapshot(found, name, labels=labels or None, retention_seconds=retention)
    click.echo(f"Created snapshot {taken.snapshot_id}")


@snapshot.command()
@label_option("A snapshot must have all of these.")
def delete(labels: dict[str, str]) -> None:
    """Delete the snapshots that have some labels. Also `rm`."""
    if not labels:
        raise click.UsageError("Give a --label. For one snapshot, use `aenv template delete`.")
    count = Api.chosen().delete_snapshots(labels)
    click.echo(f"Deleted {count} snapshot{'' if count == 1 else 's'}")


@snapshot.command("list")
@click.option(
    "--sandbox-id", metavar="ID", shell_complete=sandbox_completer(), help="Only this sandbox's."
)
@label_option("Only those with this label.")
@output_option
def list_(sandbox_id: str | None, labels: dict[str, str], output: str) -> None:
    """List the snapshots. Also `ls`."""
    snapshots = [each.json for each in Api.chosen().snapshots(labels=labels)]
    if sandbox_id is not None:
        # Match the ids that the snapshots name, since their sandbox may have ended.
        source = only_match(sandbox_id, [row["sandboxID"] or "" for row in snapshots], "sandbox")
        snapshots = [row for row in snapshots if source and row["sandboxID"] == source]
    print_rows(
        snapshots,
        output,
        {
            "SNAPSHOT ID": lambda row: row["snapshotID"],
            "NAMES": lambda row: row["names"],
            "IMAGE REF": lambda row: row.get("imageRef"),
            "SANDBOX ID": lambda row: row["sandboxID"],
            "CREATED": lambda row: local_time(row["createdAt"]),
            "EXPIRES": lambda row: local_time(row.get("expiresAt")),
        },
    )
