"""`aenv pull` and `aenv build`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING, Any, BinaryIO
from urllib.parse import urlsplit

import click
from click.core import ParameterSource

from aenv_client.cli.api import Api
from aenv_client.cli.build_log import watch_build
from aenv_client.cli.options import POSITIVE, assignments, cpu_option, memory_option, option_group
from aenv_client.cli.progress import progress_bar
from aenv_client.wire import Json
from aenv_core.host.terminal import output_option
from aenv_core.model.errors import AenvError

if TYPE_CHECKING:
    from aenv_core.host.dockerfiles import Context

_CHUNK = 1 << 20

_build_options = option_group(
    cpu_option,
    memory_option,
    click.option("--start-cmd", metavar="CMD", help="Started before the template is saved."),
    click.option("--ready-cmd", metavar="CMD", help="Repeated until it succeeds, before saving."),
    click.option(
        "--probe",
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="Wait for this port to listen, in place of --ready-cmd.",
    ),
    click.option("--no-cache", is_flag=True, help="Use no cached step."),
    click.option("--detach", "-d", is_flag=True, help="Start the build, and do not wait."),
    click.option("--timeout", type=POSITIVE, metavar="SECS", help="Stop waiting after this."),
)


@dataclass(frozen=True)
class _BuildOptions:
    """The options that `pull` and `build` share."""

    name: str
    cpus: int | None
    memory: int | None
    start_cmd: str | None
    ready_cmd: str | None
    probe: int | None
    no_cache: bool
    detach: bool
    timeout: int | None

    def __post_init__(self) -> None:
        if self.probe and self.ready_cmd is not None:
            raise click.UsageError("Give either --probe or --ready-cmd.")
        if self.detach and self.timeout:
            raise click.UsageError("Give either --detach or --timeout.")

    def build(self, api: Api, prefix: str, recipe: Json, files: "Context | None" = None) -> None:
        """Register the template, post `recipe` to the build route under `prefix`, and watch."""
        body = {"name": self.name, "cpuCount": self.cpus, "memoryMB": self.memory}
        registered = api.post("/v3/templates", body)
        template, build = registered["templateID"], registered["buildID"]
        ready = _port_check(self.probe) if self.probe else self.ready_cmd
        shared = {"startCmd": self.start_cmd, "readyCmd": ready, "force": self.no_cache}
        try:
            if files:
                _send_context(api, template, files)
            api.post(f"{prefix}/templates/{template}/builds/{build}", recipe | shared)
        except BaseException:
            # A template that was made for this build alone would wait for ever.
            with suppress(AenvError):
                if len(api.get(f"/templates/{template}/builds", limit=2)) == 1:
                    api.delete(f"/templates/{template}")
            raise
        click.echo(f"Created template {template} (build {build})")
        name, has_tag, _ = self.name.partition(":")
        reference = f"{name}:{build}" if has_tag else name
        if self.detach:
            click.echo(f"Build started.\nWatch with: aenv template watch {reference}")
        else:
            watch_build(api, template, build, reference, self.timeout)


def _port_check(port: int) -> str:
    """A ready command. Only bash can connect by itself, so other shells read the kernel's list."""
    return (
        f'if [ -n "$BASH_VERSION" ]; then : >/dev/tcp/127.0.0.1/{port}; '
        f"else grep -qs ':{port:04X} 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; fi"
    )


def default_name(image: str) -> str:
    return re.split("[@:]", image.rpartition("/")[2])[0]


@click.command()
@click.argument("image", required=False)
@click.option("--name", help="The template's name.  [default: the image's, as in `ubuntu`]")
@_build_options
@click.option(
    "--list",
    "listed",
    type=click.File("rb"),
    metavar="FILE",
    help="Pull the image on each line, for the label aenv.image. - is standard input.",
)
@click.option(
    "--jobs",
    "-j",
    type=click.IntRange(1, 256),
    default=4,
    show_default=True,
    help="How many images of the list are pulled at once.",
)
@output_option
def pull(
    image: str | None,
    name: str | None,
    listed: BinaryIO | None,
    jobs: int,
    output: str,
    **options: Any,
) -> None:
    """Make a template of an OCI image, or of each image in a list."""
    if listed and image is None:
        from aenv_client.cli.pulling import pull_list

        _refuse_options({"name", *options} - {"cpus", "memory"}, "is for one IMAGE, not a list")
        pull_list(
            listed, jobs, {"cpuCount": options["cpus"], "memoryMB": options["memory"]}, output
        )
    elif image is not None and not listed:
        _refuse_options({"jobs", "output"}, "needs --list")
        shared = _BuildOptions(default_name(image) if name is None else name, **options)
        shared.build(Api.chosen(), "/v2", {"fromImage": image})
    else:
        raise click.UsageError("Give either IMAGE or --list.")


def _refuse_options(names: set[str], reason: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        name = option.name or ""
        if name in names and context.get_parameter_source(name) == ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{option.opts[0]} {reason}.")


@click.command()
@click.argument("dockerfile", type=click.Path(path_type=Path, readable=False))
@click.option("--name", required=True, help="The template's name, or NAME:TAG.")
@click.option("--image", "--user-image", "image", help="Build on this, in place of FROM's.")
@click.option(
    "--context",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="What COPY reads from.  [default: the Dockerfile's folder]",
)
@click.option("--build-arg", multiple=True, metavar="NAME=VALUE", callback=assignments)
@click.option("--target", metavar="STAGE", help="The stage to build.  [default: the last]")
@_build_options
def build(
    dockerfile: Path,
    image: str | None,
    context: Path | None,
    build_arg: dict[str, str],
    target: str | None,
    **options: Any,
) -> None:
    """Make a template from a Dockerfile, or from a folder that has one."""
    from aenv_core.host.dockerfiles import read_dockerfile, scan_context

    shared = _BuildOptions(**options)
    api = Api.chosen()
    if dockerfile.is_dir():
        dockerfile /= "Dockerfile"
    text = read_dockerfile(dockerfile)
    with progress_bar("Reading the context"):
        files = scan_context(context or dockerfile.parent, text, dockerfile)
    recipe = {
        "dockerfile": text,
        "filesHash": files.digest if files else None,
        "buildArgs": build_arg,
        "target": target,
        "fromImage": image,
    }
    shared.build(api, "/aenv/v1", recipe, files)


def _send_context(api: Api, template: str, files: "Context") -> None:
    path = f"/templates/{template}/files/{files.digest}"
    upload = api.get(path)
    if upload["present"]:
        return
    with progress_bar("Packing the context", in_bytes=True) as bar, TemporaryFile() as tar:
        files.write_tar(tar)
        bar.begin("Sending the context", tar.tell())
        tar.seek(0)

        def chunks() -> Iterator[bytes]:
            while chunk := tar.read(_CHUNK):
                yield chunk
                bar.advance(len(chunk))

        # Only the URL's signature is used: behind a proxy, the server may not know its own address.
        target = f"{path}?{urlsplit(upload['url']).query}"
        with api.transport.open("PUT", target, {}, chunks(), None):
            pass
