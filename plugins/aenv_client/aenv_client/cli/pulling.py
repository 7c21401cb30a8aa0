"""`aenv pull --list`. The server keeps what is done, so a second run goes on from there."""

import asyncio
import re
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import BinaryIO

import click

from aenv_client.cli.api import Api as BlockingApi
from aenv_client.cli.cancelling import until_signalled
from aenv_client.cli.lists import Tally, bad_line, read_list
from aenv_client.cli.progress import ProgressBar, progress_bar
from aenv_client.environments.api import Api
from aenv_client.errors import RefusedError, UnauthenticatedError, UnavailableError
from aenv_client.wire import Json
from aenv_core.host.tasks import gather_or_cancel
from aenv_core.host.terminal import print_json, print_rows

_WAIT_SECONDS = 2
# The server checks the rest. This finds headings and further columns before any work starts.
_IMAGE = re.compile(r"(\[[0-9A-Fa-f:]+\]|[A-Za-z0-9])[A-Za-z0-9._:/@-]*")
_KEY_IS_FULL, _DISK_IS_FULL = 403, 507
# A refused size has the same status as a refused image.
_BAD_SIZE = re.compile("memory must be|the CPU count must be")


def _stops_every_image(error: RefusedError) -> bool:
    return (
        isinstance(error, UnauthenticatedError | UnavailableError)
        or error.status in (_KEY_IS_FULL, _DISK_IS_FULL)
        or bool(_BAD_SIZE.match(str(error)))
    )


@dataclass
class _ListPull:
    api: Api
    size: Json
    bar: ProgressBar
    tally: Tally
    results: dict[str, Json]
    is_limited: bool = False

    async def work_through(self, images: Iterable[str]) -> None:
        for image in images:
            try:
                result = await self._pull(image) | {"error": None}
            except RefusedError as error:
                if _stops_every_image(error):
                    raise
                result = {"template": None, "status": "failed", "error": str(error)}
                self.bar.say(f"{image}: {error}")
            self.results[image] = {"image": image, **result}
            self.tally.add(has_failed=bool(result["error"]))
            self._show()

    async def _pull(self, image: str) -> Json:
        body, has_waited = {"image": image, "waitSeconds": _WAIT_SECONDS, **self.size}, False
        while True:
            reply = await self.api.call("POST", "/aenv/v1/templates/pull", body)
            if reply["status"] != "pending":
                self.is_limited = False
                status = "pulled" if has_waited else reply["status"]
                return {"template": reply["template"], "status": status}
            if reply["problem"] and not self.is_limited:
                self.is_limited = True
                self.bar.say(f"Slowing down for the registry's rate limit: {reply['problem']}")
            has_waited = True
            self._show()

    def _show(self) -> None:
        self.bar.begin(str(self.tally), self.tally.total, self.tally.done)
        if not self.bar.is_shown:
            self.tally.report()


def pull_list(file: BinaryIO, jobs: int, size: Json, output: str) -> None:
    images = read_list(file)
    for image, number in images.items():
        if not _IMAGE.fullmatch(image):
            raise bad_line(file, number, image, "is not an image's name")
    chosen = BlockingApi.chosen()
    chosen.events(limit=1)  # fails at once if the server is away, where later calls wait for it
    server, results = chosen.transport.server, dict[str, Json]()

    async def pull_all(bar: ProgressBar) -> None:
        async with Api(server.url, server.key) as api:
            pull = _ListPull(api, size, bar, Tally(len(images), "images"), results)
            remaining = iter(images)
            await gather_or_cancel(pull.work_through(remaining) for _ in range(jobs))

    try:
        with progress_bar("Pulling", len(images)) as bar:
            asyncio.run(until_signalled(pull_all(bar)))
    finally:
        _report([results[image] for image in images if image in results], len(images), output)
    if any(result["error"] for result in results.values()):
        sys.exit(1)


def _report(rows: list[Json], total: int, output: str) -> None:
    if output == "json":
        print_json(rows)
    elif failed := [row for row in rows if row["error"]]:
        print_rows(
            failed, output, {"IMAGE": lambda row: row["image"], "ERROR": lambda row: row["error"]}
        )
    counts = Counter(row["status"] for row in rows)
    line = f"{counts['pulled']} pulled, {counts['reused']} there already, {counts['failed']} failed"
    if left := total - len(rows):
        line += f", {left} left"
    again = " Run the command again for the rest." if left or counts["failed"] else ""
    click.echo(f"{line}.{again}", err=True)
