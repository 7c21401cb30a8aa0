"""`aenv volume`, and the option that mounts volumes."""

import click

from aenv_client.cli.api import Api, segment
from aenv_client.cli.options import POSITIVE, AliasedGroup, local_time
from aenv_client.cli.progress import progress_bar
from aenv_client.errors import RefusedError
from aenv_client.wire import Json
from aenv_core.host.terminal import output_option, print_rows
from aenv_core.model.errors import AenvError


def _mounts(_context: click.Context, _option: click.Parameter, given: tuple[str]) -> list[Json]:
    mounts: list[Json] = []
    for text in given:
        name, _, path = text.removesuffix(":ro").partition(":")
        if not (name and path.startswith("/")) or ":" in path:
            raise click.BadParameter(f"{text!r} is not NAME:/PATH or NAME:/PATH:ro")
        flags = {"readOnly": True} if text.endswith(":ro") else {}
        mounts.append({"name": name, "path": path, **flags})
    return mounts


mounts_option = click.option(
    "--volume",
    "-v",
    "mounts",
    multiple=True,
    callback=_mounts,
    metavar="NAME:PATH[:ro]",
    help="Mount a volume. Can be repeated.",
)


def _own_path(name: str, action: str = "") -> str:
    return f"/aenv/v1/volumes/{segment(name)}{action}"


def _use(row: Json) -> str:
    if row["lostWrites"]:
        return f"lost writes: {row['lostWrites']}"
    if row["writerID"]:
        return f"written by {row['writerID']}"
    return "read-only" if row["readOnly"] else "writable"


@click.group(cls=AliasedGroup)
def volume() -> None:
    """Make, list and delete volumes."""


@volume.command()
@click.argument("name")
@click.option("--image", help="Start with this OCI image's files, and be read-only.")
@click.option("--path", "image_path", help="The folder of the image to take.  [default: /]")
@click.option("--size-mb", type=POSITIVE, metavar="MIB", help="[default: a sandbox's disk size]")
def create(name: str, image: str | None, image_path: str | None, size_mb: int | None) -> None:
    """Make a volume, empty or from an image."""
    body = {"name": name, "image": image, "imagePath": image_path, "sizeMB": size_mb}
    api = Api.chosen()
    with progress_bar(f"Making {name}"):
        made = api.post("/volumes", body)
    click.echo(f"Created volume {name} ({made['volumeID']})")


@volume.command("list")
@output_option
def list_(output: str) -> None:
    """List the volumes. Also `ls`."""
    columns = {
        "NAME": lambda row: row["name"],
        "ID": lambda row: row["volumeID"],
        "SIZE (MiB)": lambda row: row["sizeMB"],
        "CHANGED": lambda row: local_time(row["changedAt"]),
        "STATE": _use,
    }
    print_rows(Api.chosen().get("/volumes"), output, columns)


@volume.command("set")
@click.argument("name")
@click.argument("mode", type=click.Choice(["read-only", "writable"]))
def set_(name: str, mode: str) -> None:
    """Make a volume read-only, or writable again."""
    transport, body = Api.chosen().transport, {"readOnly": mode == "read-only"}
    transport.call("PATCH", _own_path(name), body, transport.read_seconds)
    click.echo(f"Volume {name} is {mode}")


@volume.command()
@click.argument("name")
def save(name: str) -> None:
    """Save what a sandbox has written to a volume so far."""
    if lost := Api.chosen().post(_own_path(name, "/save"))["lostWrites"]:
        raise AenvError(f"volume {name} has lost writes: {lost}")
    click.echo(f"Saved volume {name}")


@volume.command("accept-loss")
@click.argument("name")
def accept_loss(name: str) -> None:
    """Use a volume that has lost writes again, as it was last saved."""
    Api.chosen().post(_own_path(name, "/accept-loss"))
    click.echo(f"Volume {name} can be used again")


@volume.command()
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def delete(names: tuple[str, ...]) -> None:
    """Delete volumes. Also `rm`."""
    api, failures = Api.chosen(), []
    for name in dict.fromkeys(names):
        try:
            api.delete(f"/volumes/{segment(name)}")
        except RefusedError as error:
            failures.append(str(error))
        else:
            click.echo(f"Deleted volume {name}")
    if failures:
        raise AenvError("\n".join(failures))
