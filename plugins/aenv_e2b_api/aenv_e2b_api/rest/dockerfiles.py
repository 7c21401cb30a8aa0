"""Reads a request to build a Dockerfile, which E2B's API lacks."""

from pydantic import Field, StrictBool

from aenv_core.model.recipe import FromDockerfile, Recipe
from aenv_e2b_api.rest.recipes import Registry, parse_login
from aenv_e2b_api.schema import Message


class DockerfileBuild(Message):
    dockerfile: str
    files_hash: str = ""
    build_args: dict[str, str] = Field(default_factory=dict)
    target: str = ""
    from_image: str = ""
    from_image_registry: Registry | None = None
    force: StrictBool = False
    cmd: list[str] | None = None
    start_cmd: str = ""
    ready_cmd: str = ""


def parse_dockerfile_build(payload: bytes) -> Recipe:
    body = DockerfileBuild.parse(payload)
    base = FromDockerfile(
        text=body.dockerfile,
        upload=body.files_hash or None,
        arguments=body.build_args,
        target=body.target or None,
        image=body.from_image or None,
        login=parse_login(body.from_image_registry),
        cmd=body.cmd,
    )
    return Recipe(
        base,
        start_command=body.start_cmd or None,
        ready_command=body.ready_cmd or None,
        rebuild_from=0 if body.force else None,
    )
