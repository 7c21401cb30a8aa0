"""Reads a list of images or tasks from a file, and reports on the work through a long list."""

import json
import time
from typing import BinaryIO

import click

from aenv_core.host.terminal import Failure

_REPORT_SECONDS = 10


def read_list(file: BinaryIO) -> dict[str, int]:
    """The names, each with the number of its first line. A spreadsheet's one column reads too."""
    data = file.read()
    try:
        text = data.decode(json.detect_encoding(data))  # UTF-8 or UTF-16, with a BOM or without
    except UnicodeDecodeError as error:
        raise Failure(f"{file.name} is not UTF-8 text ({error.reason}): save it as that") from None
    names: dict[str, int] = {}
    lines = text.replace("\ufeff", "").splitlines()  # files that were joined have a BOM each
    for number, line in enumerate(lines, 1):
        entry = f" {line}".replace("\t", " ").partition(" #")[0]
        if name := entry.strip().strip(",; ").strip("\"'").strip():
            names.setdefault(name, number)
    if not names:
        raise Failure(f"{file.name} lists nothing")
    return names


def bad_line(file: BinaryIO, number: int, name: str, problem: str) -> Failure:
    return Failure(
        f"{file.name}, line {number}: {name[:200]!r} {problem}. "
        "Write one name on each line, with no heading and no other column"
    )


class Tally:
    """Counts finished work. `report` is the progress for a log, where there is no terminal."""

    def __init__(self, total: int, kind: str) -> None:
        self.total = total
        self.done = 0
        self.failed = 0
        self._kind = kind
        self._reported_at = time.monotonic()

    def add(self, *, has_failed: bool) -> None:
        self.done += 1
        self.failed += has_failed

    def report(self) -> None:
        if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
            self._reported_at = time.monotonic()
            click.echo(self, err=True)

    def __str__(self) -> str:
        failed = f", {self.failed} failed" if self.failed else ""
        return f"{self.done}/{self.total} {self._kind}{failed}"
