"""Finds the CRIU program: the configured one, or the one built with our patches."""

import hashlib
import re
import subprocess
from contextlib import suppress
from pathlib import Path

from aenv_core.model.errors import SetupError

OLDEST = "4.2.1"
PATCHES = sorted(Path(__file__).with_name("patches").glob("*.patch"))
ADDITIONS = sorted(Path(__file__).with_name("additions").iterdir())
"""Source files of our own, which the build puts beside CRIU's."""


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def built_path(cache: Path) -> Path:
    """The name changes with all that goes into the program, to force a build."""
    diffs = b"".join(patch.read_bytes().partition(b"\n--- ")[2] for patch in PATCHES)
    digest = hashlib.sha256(diffs + b"".join(map(Path.read_bytes, ADDITIONS))).hexdigest()[:12]
    return cache / "criu" / f"criu-{OLDEST}-{digest}"


def _version_text(program: Path, variables: dict[str, str]) -> bytes:
    command = [str(program), "--no-default-config", "--version"]
    with suppress(OSError, subprocess.TimeoutExpired):
        result = subprocess.run(
            command, capture_output=True, env=variables, timeout=30, check=False
        )
        return result.stdout
    return b""


def is_new_enough(program: Path) -> bool:
    found = re.match(rb"Version: (\d+(\.\d+)*)", _version_text(program, {}))
    return bool(found and as_numbers(found[1].decode()) >= as_numbers(OLDEST))


def has_patches(program: Path) -> bool:
    return _version_text(program, {"AENV_PROBE": "1"}) == b"aenv\n"


def find_criu(cache: Path, configured: Path | None = None) -> Path:
    """Raises SetupError. A CRIU on the host's PATH is never used, since it lacks our patches."""
    if configured:
        if is_new_enough(configured):
            return configured
        raise SetupError(f"plugins.container.criu ({configured}) is not CRIU {OLDEST} or newer")
    if is_new_enough(program := built_path(cache)):
        return program.absolute()
    raise SetupError("CRIU has not been built for this release of aenv")
