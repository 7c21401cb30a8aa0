"""Gets a recipe built on the server, unless it is there already."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from e2b import E2B, BuildInfo, SandboxException, TemplateBuildStatus

from aenv_tasks.errors import TaskError
from aenv_tasks.recipe import Recipe

_TAG = "default"
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Built:
    name: str
    build_id: str
    reused: bool

    @property
    def reference(self) -> str:
        """Pins the build, so that a rebuild elsewhere cannot change a check under way."""
        return f"{self.name}:{self.build_id}"


async def ensure_template(
    client: E2B, recipe: Recipe, log: Callable[[str], None], *, rebuild: bool
) -> Built:
    name = await asyncio.to_thread(recipe.name)
    if not rebuild and (build_id := await _ready_build(client, name)):
        return Built(name, build_id, reused=True)
    # In a thread, because even the SDK's async client hashes and packs files as it goes.
    build = await asyncio.to_thread(
        client.Template.build_in_background,
        recipe.template,
        name,
        cpu_count=recipe.cpus,
        memory_mb=recipe.memory_mb,
        skip_cache=rebuild,
    )
    await _follow(client, build, log)
    return Built(name, build.build_id, reused=False)


async def _ready_build(client: E2B, name: str) -> str | None:
    try:
        tags = await client.AsyncTemplate.get_tags(name)
    except SandboxException as error:
        if error.status_code == 404:
            return None
        raise
    for tag in tags:
        if tag.tag == _TAG:
            # A tag can point at a build that failed or still runs.
            build = BuildInfo(template_id=name, build_id=tag.build_id, name=name, alias=name)
            report = await client.AsyncTemplate.get_build_status(build)
            if report.status == TemplateBuildStatus.READY:
                return tag.build_id
    return None


async def _follow(client: E2B, build: BuildInfo, log: Callable[[str], None]) -> None:
    lines_read = 0
    while True:
        report = await client.AsyncTemplate.get_build_status(build, logs_offset=lines_read)
        for entry in report.log_entries:
            log(entry.message)
        lines_read += len(report.log_entries)
        if report.log_entries:
            continue
        if report.status == TemplateBuildStatus.READY:
            return
        if report.status == TemplateBuildStatus.ERROR:
            raise TaskError(report.reason.message if report.reason else "failed")
        await asyncio.sleep(_POLL_SECONDS)
