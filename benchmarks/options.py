"""Options and checks that the benchmarks' command lines share."""

import os
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from pathlib import Path


def count_up_to(most: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= most:
            raise ArgumentTypeError(f"{text!r} is no whole number from 1 to {most}")
        return int(text)

    return count


def _new_file(text: str) -> Path:
    """Checked before the run, which takes minutes."""
    if (path := Path(text)).is_dir() or not os.access(f"{path.parent}/", os.W_OK):
        raise ArgumentTypeError(f"{text!r} cannot be written")
    return path


def add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=_new_file, metavar="FILE", help="also write every result")


def add_report_option(parser: ArgumentParser) -> None:
    name = time.strftime("aenv-benchmarks-%Y%m%d-%H%M%S.md")
    about = "where to write the report [default: aenv-benchmarks-DATE-TIME.md]"
    parser.add_argument("--report", type=_new_file, default=name, metavar="FILE", help=about)


def require_root(parser: ArgumentParser) -> None:
    if os.geteuid():
        parser.error("it needs root: run it with sudo")
