"""Finds a CRIU that is new enough."""

import re
import subprocess
from pathlib import Path

from aenv_container.criu import changes
from aenv_core.model.errors import SetupError

OLDEST = "4.2.1"


def as_numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def built_path(cache: Path) -> Path:
    """A higher `OLDEST`, or other changes, lead to a new build."""
    return cache / "criu" / f"criu-{OLDEST}-{changes.digest()}"


def is_new_enough(program: Path) -> bool:
    try:
        command = [str(program), "--no-default-config", "--version"]
        output = subprocess.run(command, capture_output=True, env={}, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return False
    found = re.match(rb"Version: (\d+(\.\d+)*)", output.stdout)
    return bool(found and as_numbers(found[1].decode()) >= as_numbers(OLDEST))


def find_criu(cache: Path, configured: Path | None = None) -> Path:
    """The configured one, else the one that `aenv setup` built. The host's lacks our fixes."""
    if configured:
        if is_new_enough(configured):
            return configured
        raise SetupError(f"plugins.container.criu ({configured}) is not CRIU {OLDEST} or newer")
    if is_new_enough(program := built_path(cache)):
        return program.absolute()
    raise SetupError("CRIU has not been built for this release of aenv")
