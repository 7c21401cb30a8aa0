"""A task's environment as an SDK template.

Its steps are the ones that Harbor's own template begins with, so Harbor finds them in the
server's step cache.
"""

import contextlib
import hashlib
import io
import posixpath
import re
from dataclasses import dataclass

from e2b import Template, TemplateClass
from e2b_dockerfile_utils import DockerfileInstruction, parse_dockerfile_ast

from aenv_tasks.errors import TaskError
from aenv_tasks.task import Task, Warn

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_QUOTING = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""")
_ESCAPE = re.compile(r"\\.")


@dataclass(frozen=True)
class Recipe:
    template: TemplateClass
    cpus: int | None
    memory_mb: int | None
    workdir: str | None
    """Where commands run, if not in the template's own working directory."""

    def name(self) -> str:
        """Changes with the steps, the copied files and the resources. Reads all those files."""
        content = f"{self.cpus} {self.memory_mb} {Template.to_json(self.template)}"
        return f"task-{hashlib.sha256(content.encode()).hexdigest()[:32]}"


def make_recipe(task: Task, warn: Warn) -> Recipe:
    """Redirects `sys.stdout` for a moment, so it is not for threads."""
    environment = task.config.environment
    workdir = environment.workdir
    try:
        instructions = parse_dockerfile_ast(task.dockerfile).instructions if task.dockerfile else []
        if environment.docker_image:
            template = Template().from_image(environment.docker_image)
        else:
            # The SDK prints what it skips.
            with contextlib.redirect_stdout(io.StringIO()) as skipped:
                template = Template(task.context).from_dockerfile(task.dockerfile or "")
            differences = _archives_added(instructions) + _dollars_quoted(instructions)
            for line in skipped.getvalue().splitlines() + differences:
                warn(f"Dockerfile: {line}")
    except Exception as error:
        raise TaskError(f"environment/Dockerfile: {error}") from error

    # Undo the SDK's defaults, `user` and its home, in favour of Docker's.
    if environment.docker_image or all(each.name != "USER" for each in instructions):
        template = template.set_user("root")
    declared_workdir = _final_workdir(instructions)
    if declared_workdir is None:
        template = template.set_workdir("/")
    elif environment.docker_image:
        workdir = workdir or declared_workdir

    cpus = int(environment.cpus) if environment.cpus else None
    return Recipe(template, cpus, environment.memory_mb, workdir)


def _final_workdir(instructions: list[DockerfileInstruction]) -> str | None:
    workdir = None
    for instruction in instructions:
        if instruction.name == "FROM":
            workdir = None
        elif instruction.name == "WORKDIR" and instruction.args:
            workdir = posixpath.join(workdir or "/", instruction.args[0].strip("\"'"))
    return workdir


def _archives_added(instructions: list[DockerfileInstruction]) -> list[str]:
    return [
        f"ADD copies {source} without unpacking it"
        for instruction in instructions
        if instruction.name == "ADD"
        for source in instruction.args[:-1]
        if source.endswith(_ARCHIVES)
    ]


def _dollars_quoted(instructions: list[DockerfileInstruction]) -> list[str]:
    return [
        f"the SDK drops the quoting of `$`, so it is expanded in {instruction.original}"
        for instruction in instructions
        if instruction.name in ("ENV", "ARG")
        and any(map(_protects_dollar, _QUOTING.findall(instruction.original)))
    ]


def _protects_dollar(quoted: str) -> bool:
    return "$" in quoted if quoted.startswith("'") else r"\$" in _ESCAPE.findall(quoted)
